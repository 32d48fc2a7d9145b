"""sluice.torch.move_cache, against indexing."""

import pytest
from api_support import random, refused, sluice, torch
from torch_support import operator_calls, st

SLOTS = torch.tensor([[46, 47, 0, 1], [48, 49, 50, 51]])
PATH = torch.tensor([[1, 2, -1], [2, -1, -1]])
SOURCES, DESTINATIONS = [0, 1, 51], [47, 0, 49]


def moved(pool, page_axis=0):
    rows = pool.clone().movedim((page_axis, page_axis + 1), (0, 1)).flatten(0, 1)
    rows[DESTINATIONS] = rows[SOURCES]
    return rows.unflatten(0, (2, 48)).movedim((0, 1), (page_axis, page_axis + 1))


def test_all_layers_of_a_pool_as_vllm_has_it_move_in_a_compiled_call(device):
    def step(pool, slots, path):
        st.move_cache(*pool.transpose(2, 3).chunk(2, -1), slots, path)

    pool, indices = random(3, 2, 4, 48, 32, device=device), (SLOTS.to(device), PATH.to(device))
    expected = moved(pool.transpose(2, 3), 1)
    torch.compiler.reset()
    torch.compile(step, fullgraph=True, backend="aot_eager")(pool, *indices)
    assert torch.equal(pool.transpose(2, 3), expected)


def test_a_cache_with_no_heads_moves_with_its_scales(device):
    keys, scales = random(2, 48, 16, device=device), random(2, 48, device=device).float()
    expected = moved(keys), moved(scales)
    options = {"key_scales": scales, "query_starts": torch.tensor([0, 4, 8], device=device)}
    indices = SLOTS.to(device), PATH.to(device)
    calls = operator_calls(lambda: st.move_cache(keys, None, *indices, **options))
    torch.testing.assert_close((keys, scales), expected, atol=0, rtol=0)
    torch.library.opcheck(*calls.popitem())


def test_bad_input_is_named(device):
    keys, slots, path = random(2, 48, 16, device=device), SLOTS.to(device), PATH.to(device)
    with refused("key_cache: expected a pool of three to five axes"):
        st.move_cache(keys[0], None, slots, path)
    with pytest.raises(sluice.Error, match="RowIndex"):  # noqa: PT012
        st.move_cache(keys, None, slots, path.flip(1))
        st.synchronize()
