"""The functions of sluice.torch, against PyTorch's arithmetic."""

import pytest
from api_support import random, refused, sluice, torch
from torch_support import QUANTIZED, assert_near, st


def softmax_attention(query, key, value, causal=True, window=0, chunk=0):
    """Of [..., tokens, heads, D]. Returns the LSE too."""
    q, k, v = (each.double().transpose(-2, -3) for each in (query, key, value))
    k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    tokens, keys = scores.shape[-2:]
    distance = (torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys)).to(q.device)
    hidden = (distance < 0) & causal | (distance >= (window or keys))
    if chunk:
        hidden |= distance > torch.arange(keys - tokens, keys, device=q.device)[:, None] % chunk
    scores = scores.masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(-2, -3), scores.logsumexp(-1).mT


def heads(device, *shape, seed=0):
    return random(*shape, 64, device=device, seed=seed)


@pytest.mark.parametrize("leading", [(), (1,), (2, 3)])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 4}, {"chunk": 8}], ids=str)
def test_dense_attention(device, leading, options):
    query = heads(device, *leading, 4, 7).transpose(-2, -3)
    key, value = (heads(device, *leading, 2, 20, seed=i).transpose(-2, -3) for i in (1, 2))
    output, lse = st.attention(query, key, value, return_lse=True, **options)
    exact, exact_lse = softmax_attention(query, key, value, **options)
    assert_near(output, exact)
    assert_near(lse, exact_lse, 1e-5)


def test_an_output_gate_for_each_output_or_head(device):
    query, gate = random(2, 5, 4, 128, device=device).chunk(2, -1)
    key, value = (heads(device, 2, 16, 2, seed=i) for i in (1, 2))
    exact = softmax_attention(query, key, value)[0]
    assert_near(st.attention(query, key, value, gate=gate), exact * gate.double().sigmoid())
    table = torch.arange(2, device=device)[:, None]
    lengths = torch.tensor([16, 16], device=device)
    output = st.paged_attention(
        query, key, value, table, lengths, gate=gate[..., 0], gate_function="softplus"
    )
    assert_near(output, exact * torch.nn.functional.softplus(gate[..., :1].double()))
    with refused("gate: expected [2, 5, 4], or the output's shape, got bfloat16[2, 5, 256]"):
        st.attention(query, key, value, gate=gate.flatten(-2))
    with refused("gate_function: expected sigmoid or softplus, got 'silu'"):
        st.attention(query, key, value, gate=gate, gate_function="silu")


def test_norms_over_all_heads_and_of_values(device):
    query, key = (heads(device, 3, count, seed=count) for count in (4, 2))
    weights = {"query_norm": random(256, device=device), "key_norm": random(128, device=device)}
    caches = key.new_zeros(2, 3, 2, 64)
    slots = torch.arange(3, device=device)
    options = {"norms_span_heads": True, "normalizes_values": True}
    normed = st.write_cache(key, key, *caches, slots, query=query, **weights, **options)
    norm = torch.nn.functional.rms_norm
    for actual, given, weight in zip(
        (normed, caches[0]), (query, key), weights.values(), strict=True
    ):
        assert_near(
            actual.flatten(1), norm(given.flatten(1).double(), weight.shape, weight.double())
        )
    assert_near(caches[1], norm(key.double(), [64]))


@pytest.mark.parametrize("sizes", [(192, 128), (24, 40)], ids=str)
def test_keys_and_values_of_unequal_sizes(device, sizes):
    query, key = (random(20, count, sizes[0], device=device, seed=count) for count in (4, 2))
    value = random(20, 2, sizes[1], device=device)
    exact = softmax_attention(query, key, value)[0]
    assert_near(st.attention(query, key, value), exact)
    caches = [key.new_zeros(2, 16, 2, size) for size in sizes]
    slots = torch.arange(20, device=device)
    st.write_cache(key, value, *caches, slots)
    assert_near(st.paged_attention(query, *caches, slots[None, :2], slots[-1:] + 1), exact)


def test_attention_over_chunks_of_keys_merges(device):
    query, key, value = (heads(device, 2, n, 2, seed=i) for i, n in enumerate((3, 30, 30)))
    chunks = zip(key.chunk(3, 1), value.chunk(3, 1), strict=True)
    first, second, third = (st.attention(query, *x, causal=False, return_lse=True) for x in chunks)
    exact, exact_lse = softmax_attention(query, key, value, causal=False)
    for output, lse in (
        st.merge_attention(*st.merge_attention(*first, *second), *third),
        st.merge_attention(*first, *map(torch.stack, zip(second, third, strict=True))),
    ):
        assert_near(output, exact)
        assert_near(lse, exact_lse, 1e-5)
    with pytest.raises(
        sluice.Error, match=r"others_lse: expected \[2, 3, 2\], got float32\[2, 2, 3"
    ):
        st.merge_attention(*first, second[0], second[1].mT)


def test_packed_attention_and_rows_in_no_sequence(device):
    query, key, value = (heads(device, 12, 2, seed=i) for i in range(3))
    output = st.packed_attention(query, key, value, torch.tensor([0, 3, 3, 10], device=device))
    for rows in (slice(0, 3), slice(3, 10)):
        assert_near(output[rows], softmax_attention(query[rows], key[rows], value[rows])[0])
    assert not output[10:].any()


def test_a_cache_is_written_and_attended_to(device):
    query, key, value = (heads(device, 2, 20, count, seed=i) for i, count in enumerate((4, 2, 2)))
    caches = torch.zeros(2, 5, 16, 2, 64, dtype=torch.bfloat16, device=device)
    table = torch.tensor([[3, 0], [1, 4]], device=device)
    positions = torch.arange(20, device=device).expand(2, 20)
    angles = random(20, 32, dtype=torch.float32, device=device)
    rotated = st.write_cache(
        key,
        value,
        *caches,
        table.gather(1, positions // 16) * 16 + positions % 16,
        query=query,
        positions=positions,
        cos_sin=torch.cat([angles.cos(), angles.sin()], 1),
    )

    def rope(x):
        turned = torch.complex(*x.float().chunk(2, -1)) * (1j * angles[:, None]).exp()
        return torch.cat([turned.real, turned.imag], -1).bfloat16()

    assert_near(rotated, rope(query))
    exact = softmax_attention(rotated, rope(key), value)[0]
    lengths = torch.tensor([20, 20], device=device)
    assert_near(st.paged_attention(rotated, *caches, table, lengths), exact)
    assert_near(st.paged_attention(rotated[:, -1], *caches, table, lengths), exact[:, -1])


def test_a_bad_page_is_raised(device):
    cache = heads(device, 2, 16, 1)
    table, lengths = torch.tensor([[2]], device=device), torch.tensor([5], device=device)
    with pytest.raises(sluice.Error, match="(?i)page") as caught:
        st.paged_attention(heads(device, 1, 1), cache, cache, table, lengths)
        st.synchronize()
    assert caught.value.code == sluice.ErrorCode.PlanFault


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_norms(device, dtype):
    x, residual = (random(3, 2, 100, dtype=dtype, device=device, seed=i) for i in range(2))
    weight = random(100, dtype=dtype, device=device, seed=2)

    def exact(rows, offset=0):
        return torch.nn.functional.rms_norm(rows.double(), [100], weight.double() + offset, 0.01)

    assert_near(st.rms_norm(x[:, 1], weight, 0.01), exact(x[:, 1]))
    output, total = st.add_rms_norm(x, residual, weight, 0.01, weight_offset=1)
    assert torch.equal(total, x + residual)
    assert_near(output, exact(total, 1))
    output, total = st.add_rms_norm(x, residual, eps=0.01, input_weight=weight, sum_scale=0.5)
    assert_near(total, (exact(x) + residual) / 2)
    assert_near(output, torch.nn.functional.rms_norm(total.double(), [100], eps=0.01))


@pytest.mark.parametrize("format_", QUANTIZED)
def test_quantising_gives_the_hosts_bits(device, format_):
    x = random(2, 3, 160)
    view = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=x.flatten(0, 1))
    exact = sluice.quantize(view, sluice.parse_weight_format(format_), span=sluice.ScaleSpan.Row)
    values = st.dequantize(st.quantize(x.to(device), format_), torch.float32)
    assert torch.equal(values.cpu(), torch.from_dlpack(sluice.dequantize(exact, torch.float32)))


def test_routing(device):
    logits = random(2, 3, 8, dtype=torch.float32, device=device)
    ids, weights = st.route(logits, 2)
    best = logits.softmax(-1).topk(2)
    assert torch.equal(ids.long(), best.indices)
    assert_near(weights, best.values, 1e-5)


def test_sampling(device):
    logits = torch.tensor([0.1, 0.6, 0.3], device=device).log().expand(50, 80, 3)
    torch.manual_seed(0)
    tokens = st.sample(logits)
    assert_near(tokens.flatten().bincount() / 4000, logits[0, 0].exp(), 0.05)
    assert not torch.equal(st.sample(logits), tokens)
    torch.manual_seed(0)
    assert torch.equal(st.sample(logits), tokens)
    assert st.sample(logits, temperature=0).unique().tolist() == [1]
    assert st.sample(logits, top_k=2).unique().tolist() == [1, 2]
    assert st.sample(logits, top_p=torch.tensor(0.5, device=device)).unique().tolist() == [1]
    seeds = torch.arange(4000, device=device).view(80, 50).T
    first = st.sample(logits, seeds=seeds.clone())
    assert torch.equal(st.sample(logits, seeds=seeds), first)
    assert not torch.equal(st.sample(logits, seeds=seeds), first)


def test_bad_input_is_named(device):
    x = heads(device, 2, 5, 2)
    with refused("key: expected [..., keys, heads, D] to match bfloat16[2, 5, 2, 64]"):
        st.attention(x, x[0], x[0])
    with refused("key: expected as many keys as the causal query's 5"):
        st.attention(x, x[:, :3], x[:, :3])
    with refused("page_table: expected [sequences, most pages], got int64[2]"):
        st.paged_attention(x, x, x, torch.arange(2), torch.arange(2))
    with refused("temperature: expected a number or [2, 5, 2], got float32[3]"):
        st.sample(x, temperature=torch.ones(3))
    with refused("format: expected one of nvfp4, mxfp4, mxfp8, fp8-block, fp8, got 'int4'"):
        st.quantize(x, "int4")
    with pytest.raises(TypeError, match="is_causal"):
        st.attention(x, x, x, is_causal=True)
