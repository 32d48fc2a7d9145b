"""Trees of drafts, batch invariance and odd pages in sluice.torch's attention."""

from functools import partial

import pytest
from api_support import random, refused, torch
from torch_support import assert_near, operator_calls, st

PAGE, KEYS = 48, 90
PAGES = [2, 0]


def paged(kind, device):
    """A function of queries and key lengths, with the keys and values that it attends to."""
    cache = random(3, PAGE, 1, 64, device=device, seed=1)
    key = cache[PAGES].flatten(0, 1)[:KEYS]
    table = torch.tensor([PAGES], dtype=torch.int32, device=device)
    if kind == "latent":
        function = partial(st.latent_attention, cache=cache[:, :, 0], latent_dim=32)
    else:
        function = partial(st.paged_attention, key_cache=cache, value_cache=cache[..., :32])

    def attend(query, keys, **options):
        lengths = torch.tensor([keys], dtype=torch.int32, device=device)
        return function(query, page_table=table, key_lengths=lengths, scale=0.25, **options)

    return attend, key[:, 0].double(), key[:, 0, :32].double()


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_a_draft_sees_only_its_ancestors(device, kind):
    attend, key, value = paged(kind, device)
    query = random(5, 4, 64, device=device)
    parents = torch.tensor([[-1, -1, 0, 1]], device=device)
    seen = torch.ones(5, KEYS, dtype=torch.bool, device=device)
    seen[:, -4:] = torch.tensor([[0] * 4, [1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]])
    logits = (query.double() @ key.T / 4).masked_fill(~seen[:, None], -torch.inf)
    assert_near(attend(query, KEYS, draft_parents=parents), logits.softmax(-1) @ value)
    with refused("draft_parents"):
        attend(query, KEYS, draft_parents=parents[0])


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_a_token_alone_has_the_bits_that_it_has_in_a_prefill(device, kind):
    attend = partial(paged(kind, device)[0], batch_invariant=True)
    query = random(KEYS, 4, 64, device=device)
    assert torch.equal(attend(query[70:71], 71)[0], attend(query, KEYS)[70])


def test_lists_may_be_batch_invariant(device):
    query, cache = random(3, 4, 64, device=device), random(2, PAGE, 1, 64, device=device, seed=1)
    slots = torch.arange(900, device=device).view(3, 300) % (2 * PAGE)
    for attend in (
        partial(st.sparse_attention, key=cache, value=cache),
        partial(st.sparse_latent_attention, cache=cache[:, :, 0], latent_dim=32, scale=0.25),
    ):
        whole = attend(query, slots=slots, batch_invariant=True)
        assert_near(whole, attend(query, slots=slots).double())
        assert torch.equal(attend(query[2:], slots=slots[2:], batch_invariant=True), whole[2:])


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_the_operators_pass_opcheck(device, kind):
    options = {"draft_parents": torch.tensor([[-1, -1]], device=device), "batch_invariant": True}
    attend = partial(paged(kind, device)[0], **options)
    calls = operator_calls(attend, random(3, 4, 64, device=device), KEYS)
    assert len(calls) == 1
    for op, args in calls.items():
        torch.library.opcheck(op, args)
