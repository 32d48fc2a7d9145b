"""Attention and its cache, against PyTorch."""

import itertools
import pickle

import pytest
from api_support import random, refused, sluice, torch, version_one_pickle

HEADS = {"query_heads": 6, "kv_heads": 2, "head_dim": 64}
# Queries and keys: prefill, decode, a chunk and an empty slot.
LENGTHS = [(150, 150), (1, 700), (20, 333), (0, 0)]


def starts(counts, device):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def pytorch_attention(query, key, value, window=0):
    """Of one sequence, in fp64."""
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    mask = (behind >= 0) & (behind < (window or len(key)))
    parts = (part.cpu().double().transpose(0, 1) for part in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*parts, attn_mask=mask, enable_gqa=True).transpose(0, 1)


def assert_near(actual, expected):
    """A weight and the output are each rounded to bf16, and Σ p |v| is about 1."""
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2**-8, atol=2**-7)


def test_one_sequence_from_a_fused_tensor_with_its_lse(stream, device):
    query, key, value = random(200, 10, 64, device=device).split([6, 2, 2], 1)
    output, lse = torch.empty_like(query), torch.empty(200, 6, device=device)
    plan = sluice.AttentionPlan(stream, **HEADS, max_tokens=200, max_context=200)
    plan.execute(stream, query=query, key=key, value=value, output=output, lse=lse)
    assert_near(output, pytorch_attention(query, key, value))
    logits = torch.einsum("thd,khd->htk", query.double(), key.double().repeat_interleave(3, 1)) / 8
    hidden = torch.ones(200, 200, dtype=torch.bool, device=device).triu(1)
    expected = logits.masked_fill(hidden, -torch.inf).logsumexp(-1).T
    torch.testing.assert_close(lse.double(), expected, rtol=0, atol=1e-4)
    with refused("query: expected bf16[tokens, 6, 64], got bf16[200, 2, 64]"):
        plan.execute(stream, query=key, key=key, value=value, output=output)


@pytest.mark.parametrize("window", [0, 100])
def test_a_packed_batch(window, stream, device):
    queries, keys = zip(*LENGTHS, strict=True)
    query = random(sum(queries), 6, 64, device=device)
    key, value = random(2, sum(keys), 2, 64, device=device, seed=1)
    output = torch.empty_like(query)
    plan = sluice.AttentionPlan(
        stream, **HEADS, max_tokens=256, max_batch=4, max_context=700, window=window
    )
    plan.execute(
        stream,
        query=query,
        key=key,
        value=value,
        output=output,
        query_starts=starts(queries, device),
        key_starts=starts(keys, device),
    )
    sequences = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    assert_near(output, torch.cat([pytorch_attention(*each, window) for each in sequences]))


def test_keys_are_rotated_written_copied_and_read_by_page(stream, device):
    query, key, value = random(40, 10, 64, device=device).split([6, 2, 2], 1)
    angles = torch.arange(40)[:, None] * 1e4 ** -torch.linspace(0, 1, 32)
    turns = torch.polar(torch.ones(40, 32), angles)[:, None]

    def rotated(heads):
        pairs = torch.complex(*heads.cpu().float().chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1).bfloat16()

    expected = pytorch_attention(rotated(query), rotated(key), value)
    key_pool, value_pool = query.new_full((2, 6, 16, 2, 64), torch.nan)
    pools = {"key_cache": key_pool, "value_cache": value_pool}
    positions, written = torch.arange(40, device=device), torch.tensor([4, 0, 2], device=device)
    sluice.CacheWritePlan(stream, **HEADS).execute(
        stream,
        query=query,
        key=key,
        value=value,
        slots=written[positions // 16] * 16 + positions % 16,
        positions=positions,
        cos_sin=torch.cat([angles.cos(), angles.sin()], -1).to(device),
        **pools,
    )
    copier = sluice.PageCopyPlan(stream, page_size=16, kv_heads=2, head_dim=64)
    copier.execute(stream, sources=written, destinations=written + 1, **pools)

    output = torch.empty_like(query)
    plan = sluice.AttentionPlan(stream, **HEADS, max_tokens=40, max_context=48, page_size=16)
    plan.execute(
        stream,
        query=query,
        key=key_pool,
        value=value_pool,
        output=output,
        page_table=(written + 1).int()[None],
        key_lengths=torch.tensor([40], dtype=torch.int32, device=device),
    )
    assert plan.status().take_blocking() == []
    assert_near(output, expected)


@pytest.mark.parametrize("count", [1, 5])
def test_append_does_the_work_of_a_cache_write_first(count, stream, device):
    qkv = random(2 * count, 10, 64, device=device)
    query, key, value = qkv.split([6, 2, 2], 1)
    table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=device)
    positions = torch.tensor([[14], [20]], device=device) + torch.arange(count, device=device)
    angles = random(32, 16, dtype=torch.float32, device=device, seed=1)
    write = {
        "slots": (table.gather(1, positions // 16) * 16 + positions % 16).flatten(),
        "positions": positions.flatten(),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], 1),
        "query_norm": 1 + random(64, device=device, seed=2) / 4,
        "key_norm": 1 + random(64, device=device, seed=3) / 4,
        "epsilon": 0.1,
    }
    pages = {"page_table": table, "key_lengths": positions[:, -1].int() + 1}
    sizes = HEADS | {"max_tokens": 10, "max_batch": 2, "max_context": 32, "page_size": 16}
    rope = {"rotary_dim": 32, "interleaved": True}
    ours, theirs = (random(2, 4, 16, 2, 64, device=device, seed=4) for _ in range(2))
    rotated, output, expected = query.new_empty(3, *query.shape)

    new = {"query": query, "key": key, "value": value, "query_output": rotated}
    sluice.CacheWritePlan(stream, **HEADS, **rope).execute(
        stream, key_cache=theirs[0], value_cache=theirs[1], **new, **write
    )
    sluice.AttentionPlan(stream, **sizes).execute(
        stream, query=rotated, key=theirs[0], value=theirs[1], output=expected, **pages
    )
    plan = sluice.AttentionPlan(stream, **sizes, append=sluice.Append(**rope))
    operands = {"query": query, "key": ours[0], "value": ours[1], "output": output} | pages | write
    plan.execute(stream, new_key=key, new_value=value, **operands)
    assert plan.status().take_blocking() == []
    assert_near(output, expected.cpu().double())
    assert torch.equal(ours, theirs)
    assert torch.equal(qkv, random(2 * count, 10, 64, device=device))
    with refused("new_value: expected"):
        plan.execute(stream, new_key=key, **operands)
    with refused("page_size: expected a paged cache with append, got 0"):
        sluice.AttentionPlan(stream, **sizes | {"page_size": 0}, append=sluice.Append())


def test_a_spec_pickles_with_append_and_one_of_version_one_loads():
    sizes = HEADS | {"max_tokens": 8, "max_context": 32, "page_size": 16}
    plain = sluice.AttentionSpec(**sizes)
    spec = sluice.AttentionSpec(**sizes, append=sluice.Append(rotary_dim=32, interleaved=True))
    assert {plain: "plain", spec: "append"}[pickle.loads(pickle.dumps(spec))] == "append"
    assert pickle.loads(version_one_pickle("AttentionSpec", **sizes)) == plain
