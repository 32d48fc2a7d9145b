"""Sampling's options, rejection sampling and log-probabilities, against plain PyTorch."""

import pickle

import pytest
from api_support import random, refused, sluice, torch
from torch_support import operator_calls, st

VOCABULARY = 96


def packed(allowed):
    """As xgrammar lays a mask out."""
    bits = allowed.unflatten(-1, (-1, 32)).long() << torch.arange(32, device=allowed.device)
    return bits.sum(-1).int()


def every_option(device, *positions):
    torch.manual_seed(0)
    rows = positions[0]
    tensors = {
        "token_counts": torch.randint(-1, 3, (rows, VOCABULARY), dtype=torch.int32),
        "count_slots": torch.arange(rows).flip(0),
        "bias_tokens": torch.randint(VOCABULARY, (rows, 9)),
        "bias_values": torch.randn(rows, 9),
        "token_mask": packed(torch.rand(*positions, VOCABULARY) < 0.7),
        "seeds": torch.arange(rows),
    }
    numbers = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.4}
    return {name: tensor.to(device) for name, tensor in tensors.items()} | numbers | penalties


def test_the_steps_are_those_of_plain_pytorch(device):
    logits = random(5, VOCABULARY, device=device)
    options = every_option(device, 5)
    counts = options["token_counts"].flip(0)
    shifts = torch.arange(32, device=device)
    allowed = (options["token_mask"][..., None] >> shifts & 1).flatten(1).bool()
    x = logits.double().scatter_add(1, options["bias_tokens"], options["bias_values"].double())
    x = torch.where(counts == 0, x, torch.where(x > 0, x / 1.2, x * 1.2))
    x = (x - 0.3 * counts.clamp(min=0) - 0.4 * (counts > 0)).where(allowed, -torch.inf) / 1.5
    x = x.where(x.softmax(-1) >= 0.1 * x.softmax(-1).amax(-1, keepdim=True), -torch.inf)
    x = x.where(x >= x.topk(30).values[:, -1:], -torch.inf)
    mass_above = ((x[:, None] > x[..., None]) * x.softmax(-1)[:, None]).sum(-1)
    expected = x.where(mass_above < 0.9, -torch.inf).log_softmax(-1).float()

    tokens, scores, probabilities = st.sample(
        logits, **options, logprobs=3, processed_logprobs=True, return_probabilities=True
    )
    torch.testing.assert_close(probabilities, expected.exp())
    torch.testing.assert_close(scores.logprobs, expected.gather(1, tokens[:, None])[:, 0])
    torch.testing.assert_close(scores.top_logprobs, expected.topk(3).values)
    drawn = torch.nn.functional.one_hot(tokens, VOCABULARY).bool()
    after = torch.where(drawn, counts.clamp(min=0) + 1, counts)
    assert torch.equal(options["token_counts"].flip(0), after)


def test_logprobs_of_a_prompt(device):
    logits = random(2, 6, VOCABULARY, dtype=torch.float32, device=device)[:, :-1]
    tokens = torch.arange(10, device=device).view(2, 5)
    expected = logits.log_softmax(-1)
    scores = st.logprobs(logits, tokens, 20)
    torch.testing.assert_close(scores.logprobs, expected.gather(2, tokens[..., None])[..., 0])
    torch.testing.assert_close(scores.top_logprobs, expected.topk(20).values)
    assert torch.equal(scores.top_tokens, expected.topk(20).indices)
    assert st.logprobs(logits, tokens).top_tokens.shape == (2, 5, 0)
    greedy, raw = st.sample(logits, temperature=0, logprobs=0)
    torch.testing.assert_close(raw.logprobs, st.logprobs(logits, greedy).logprobs)


def test_drafts_of_another_model_give_the_targets_tokens(device):
    torch.manual_seed(0)
    target, drafter = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.3, 0.2]], device=device)
    drafts, probabilities = st.sample(drafter.log().expand(4000, 2, 3), return_probabilities=True)
    result = st.rejection_sample(target.log().expand(4000, 3, 3), drafts, probabilities)
    shares = result.tokens[:, 0].bincount() / 4000
    torch.testing.assert_close(shares, target, atol=0.03, rtol=0)
    assert abs((result.rejected < 2).float().mean() - torch.minimum(target, drafter).sum()) < 0.03
    assert torch.equal((result.tokens < 0).sum(1), result.rejected.long())


def test_a_tree_that_all_sequences_share(device):
    logits = torch.eye(4, device=device).expand(2, 4, 4)
    drafts = torch.tensor([[1, 0, 2], [0, 3, 1]], device=device)
    parents = torch.tensor([-1, -1, 1], device=device)
    result = st.rejection_sample(logits, drafts, draft_parents=parents, temperature=0)
    assert result.tokens.tolist() == [[0, 2, 3, -1], [0, 1, -1, -1]]
    assert result.path.tolist() == [[1, 2, -1], [0, -1, -1]]
    assert result.last_tokens.tolist() == [3, 1]
    assert st.rejection_sample(logits[:, :1], drafts[:, :0], top_k=1).tokens.tolist() == [[0], [0]]


def test_the_operators_pass_opcheck_and_compile(device):
    def step(logits, options):
        first = options | {"token_mask": options["token_mask"][:, 0]}
        drafts, scores, drafted = st.sample(
            logits[:, 1], **first, logprobs=2, return_probabilities=True
        )
        result = st.rejection_sample(
            logits, drafts[:, None], drafted[:, None], **options, logprobs=1
        )
        given = st.logprobs(logits, result.tokens, 1)
        return *scores, *result[:4], *result.logprobs, *given, options["token_counts"]

    logits = random(3, 2, VOCABULARY, device=device)
    calls = operator_calls(step, logits, every_option(device, 3, 2))
    assert len(calls) == 3
    for op, args in calls.items():
        torch.library.opcheck(op, args)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    results = (each(logits, every_option(device, 3, 2)) for each in (compiled, step))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_mask_that_allows_nothing_is_raised(device):
    mask = torch.zeros(1, 3, dtype=torch.int32, device=device)
    with pytest.raises(sluice.Error, match="NoDistribution"):  # noqa: PT012
        st.sample(random(1, VOCABULARY, device=device), token_mask=mask)
        st.synchronize()


def test_bad_input_is_named():
    logits, drafts = random(2, 3, VOCABULARY), torch.zeros(2, 2, dtype=torch.int64)
    with refused("token_counts: expected a tensor with presence_penalty"):
        st.sample(logits, presence_penalty=1.0)
    with refused("token_mask: expected [2, 3, words], got int64[2, 2]"):
        st.sample(logits, token_mask=drafts)
    with refused("logprobs: expected 0 to 20, got 21"):
        st.sample(logits, logprobs=21)
    with refused("logits: expected a row more than the 2 drafts"):
        st.rejection_sample(logits[:, :2], drafts)
    with refused("tokens: expected [2, 3], got int64[2, 2]"):
        st.logprobs(logits, drafts)


def test_specs_pickle():
    for spec in (
        sluice.SampleSpec(vocabulary=8, max_rows=2, processed_logprobs=True),
        sluice.RejectionSampleSpec(vocabulary=8, max_sequences=2),
        sluice.LogprobsSpec(vocabulary=8),
    ):
        assert pickle.loads(pickle.dumps(spec)) == spec
