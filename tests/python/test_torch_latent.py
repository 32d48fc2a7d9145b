"""MLA and sparse attention in sluice.torch, against PyTorch's arithmetic."""

import pytest
from api_support import random, refused, sluice, torch
from torch_support import assert_near, operator_calls, st

FP8 = torch.float8_e4m3fn
HEADS, PLAIN, PAGE = 16, 128, 16
SCALE = 192**-0.5


def integers(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def slots_of(table, count):
    keys = torch.arange(count, device=table.device)
    return table[keys // PAGE] * PAGE + keys % PAGE


def angles(device):
    turns = torch.arange(64.0)[:, None] * 0.7 ** torch.arange(32)
    return torch.cat([turns.cos(), turns.sin()], 1).to(device)


def rotated(values, cos_sin, interleaved):
    """The first 64 of [tokens, heads, D], at positions from 0."""
    cos, sin = cos_sin[: len(values), None].double().chunk(2, -1)
    values, axis = values.double(), -1 if interleaved else -2
    x, y = values[..., :64].unflatten(-1, (32, 2) if interleaved else (2, 32)).unbind(axis)
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
    return torch.cat([turned, values[..., 64:]], -1)


def attend(query, key, value, seen, scale):
    """Of [tokens, heads, D], where seen is [tokens, keys]."""
    logits = torch.einsum("thd,shd->ths", query.double(), key.double()) * scale
    logits = logits.masked_fill(~seen[:, None], -torch.inf)
    return torch.einsum("ths,shd->thd", logits.softmax(-1), value.double()), logits.logsumexp(-1)


def empty_cache(kind, device):
    return torch.zeros(4, PAGE, 656 if kind == torch.uint8 else 576, dtype=kind, device=device)


@pytest.mark.parametrize("kind", [torch.bfloat16, FP8, torch.uint8], ids=str)
def test_a_write_and_a_gather(device, kind):
    latent, query = random(40, 576, device=device), random(40, HEADS, 64, device=device, seed=1)
    norm, cos_sin = random(512, device=device, seed=2), angles(device)
    cache, table = empty_cache(kind, device), integers([[3, 0, 2]], device)
    rope = {"positions": torch.arange(40, device=device), "cos_sin": cos_sin}
    turned = st.write_latents(latent, cache, slots_of(table[0], 40), query=query, norm=norm, **rope)
    assert_near(turned, rotated(query, cos_sin, True))

    rows = st.gather_latents(
        cache, table, integers([0, 30], device), 32, first_keys=integers([10], device)
    )
    normalized = torch.rms_norm(latent[:, :512].double(), [512], norm.double(), 1e-6)
    exact = torch.cat([normalized, rotated(latent[:, None, 512:], cos_sin, True)[:, 0]], 1)
    assert_near(rows[:30], exact[10:], 2**-7 if kind == torch.bfloat16 else 2**-4)
    assert not rows[30:].any()


@pytest.mark.parametrize(
    ("kind", "format"),
    [(torch.bfloat16, None), (FP8, "fp8-block"), (torch.uint8, "nvfp4")],
    ids=str,
)
def test_the_absorbed_form_equals_the_expanded(device, kind, format):
    weight = values = random(HEADS * 256, 512, device=device) / 24
    if format:
        values = st.dequantize(weight := st.quantize(weight, format))
    cache, table = empty_cache(kind, device), integers([[3, 0, 2]], device)
    st.write_latents(random(40, 576, device=device, seed=1), cache, slots_of(table[0], 40))
    query = random(3, HEADS, 192, device=device, seed=2)

    absorbed = torch.cat(
        [st.head_linear(query[..., :PLAIN], weight, transposed=True), query[..., PLAIN:]], -1
    )
    latents, lse = st.latent_attention(
        absorbed, cache, table, integers([40], device), scale=SCALE, return_lse=True
    )
    output = st.head_linear(latents, weight, first_row=PLAIN)

    rows = st.gather_latents(cache, table, integers([0, 40], device), 40).double()
    key, value = (rows[:, :512] @ values.double().T).view(40, HEADS, 256).chunk(2, -1)
    key = torch.cat([key, rows[:, None, 512:].expand(-1, HEADS, -1)], -1)
    exact, exact_lse = attend(
        query, key, value, torch.ones(3, 40, device=device).tril(37) > 0, SCALE
    )
    assert_near(output, exact)
    assert_near(lse, exact_lse, 2**-9)


@pytest.mark.parametrize("format", [None, "fp8-block", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 1, 40])
def test_a_write_that_absorbs_gives_the_bits_of_two_calls(device, format, tokens):
    weight = random(HEADS * 256, 512, device=device) / 24
    weight = st.quantize(weight, format) if format else weight
    latent = random(tokens, 576, device=device, seed=1)
    query = random(tokens, HEADS, 192, device=device, seed=2)
    slots = torch.arange(tokens, device=device)
    rope = {"positions": slots + 3, "cos_sin": angles(device)}
    cache, apart = (empty_cache(torch.bfloat16, device) for _ in range(2))

    absorbed = st.write_latents(latent, cache, slots, query=query, weight=weight, **rope)
    turned = st.write_latents(latent, apart, slots, query=query[..., PLAIN:], **rope)
    plain = st.head_linear(query[..., :PLAIN], weight, transposed=True)
    assert torch.equal(absorbed, torch.cat([plain, turned], -1))
    assert torch.equal(cache, apart)


def test_a_write_that_cannot_absorb_leaves_the_cache():
    latent, cache, slots = random(1, 576), empty_cache(torch.bfloat16, "cpu"), integers([0], "cpu")
    query, weight = random(1, HEADS, 192), random(HEADS * 256, 512)
    for operands, text in [
        ({"weight": weight}, "query: expected whole heads with a weight"),
        ({"query": query[..., PLAIN:], "weight": weight}, "query: expected whole heads"),
        ({"query": query}, "query: expected"),
        ({"query": query, "weight": weight[:100]}, "weight: expected as many rows"),
        ({"query": query, "weight": weight[:, :256]}, "weight: expected"),
    ]:
        with refused(text):
            st.write_latents(latent, cache, slots, **operands)
    assert not cache.any()


@pytest.mark.parametrize("kind", [torch.bfloat16, FP8, torch.uint8], ids=str)
def test_pages_of_latents_are_copied_as_two_halves(device, kind):
    cache = empty_cache(kind, device)
    st.write_latents(random(PAGE, 576, device=device), cache, torch.arange(PAGE, device=device))
    keys, values = cache.view(FP8 if kind == torch.uint8 else kind)[:, :, None].chunk(2, -1)
    stream = (sluice.Context.cuda(0) if device == "cuda" else sluice.Context.host()).create_stream()
    sizes = {"page_size": PAGE, "kv_heads": 1, "head_dim": keys.shape[-1]}
    pages = {"sources": integers([0], device), "destinations": integers([2], device)}
    plan = sluice.PageCopyPlan(stream, cache=keys.dtype, **sizes)
    plan.execute(stream, key_cache=keys, value_cache=values, **pages)
    stream.synchronize()
    assert torch.equal(cache[2].view(torch.uint8), cache[0].view(torch.uint8))


def random_lists(device):
    slots = random(5, 64, dtype=torch.float32).argsort()[:, :20].int().to(device)
    slots[1, 3:9] = -1
    seen = (slots[..., None] == torch.arange(64, device=device)).any(1)
    return slots, seen


def test_mla_over_lists(device):
    query, cache = random(5, HEADS, 320, device=device), random(4, PAGE, 320, device=device, seed=1)
    slots, seen = random_lists(device)
    keys = cache.view(64, 1, 320).expand(-1, HEADS, -1)
    output = st.sparse_latent_attention(query, cache, slots, scale=0.1, latent_dim=256)
    assert_near(output, attend(query, keys, keys[..., :256], seen, 0.1)[0])


@pytest.mark.parametrize("leading", [(64,), (4, PAGE)], ids=str)
def test_gqa_over_lists(device, leading):
    query = random(5, 8, 64, device=device)
    key, value = (random(*leading, 2, 64, device=device, seed=seed) for seed in (1, 2))
    slots, seen = random_lists(device)
    output, lse = st.sparse_attention(query, key, value, slots.long(), return_lse=True)
    shared = (each.view(64, 2, 64).repeat_interleave(4, 1) for each in (key, value))
    exact, exact_lse = attend(query, *shared, seen, 1 / 8)
    assert_near(output, exact)
    assert_near(lse, exact_lse, 1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_indexer_from_its_projections_to_slots(device, interleaved):
    key, weights = random(40, 128, device=device), random(40, 32, device=device, seed=1)
    query, cos_sin = random(40, 32, 128, device=device, seed=2), angles(device)
    norm, bias = random(2, 128, device=device, seed=3)
    cache = torch.zeros(4, PAGE, 128, dtype=FP8, device=device), torch.zeros(4, PAGE, device=device)
    table = integers([[3, 0, 2]], device)
    slots = slots_of(table[0], 40)
    options = {
        "positions": torch.arange(40, device=device),
        "cos_sin": cos_sin,
        "norm": norm,
        "norm_bias": bias,
    }
    queries = st.write_indexer(
        key, query, weights, *cache, slots, interleaved=interleaved, **options
    )
    scores, lengths, sequences = st.indexer_scores(*queries, *cache, table, integers([40], device))

    keys = torch.layer_norm(key.double(), [128], norm.double(), bias.double(), 1e-6)
    dots = (
        rotated(query, cos_sin, interleaved) @ rotated(keys[:, None], cos_sin, interleaved)[:, 0].T
    )
    exact = (dots.relu() * weights[..., None]).sum(1) / 64
    assert_near(scores[:, :40].tril(), exact.tril(), 2**-4)
    assert torch.equal(scores == -torch.inf, torch.ones_like(scores).triu(1) > 0)

    chosen = st.top_k(scores, 8, lengths, sequences, page_table=table, page_size=PAGE)
    assert chosen[2].tolist() == [48, 49, 50, -1, -1, -1, -1, -1]
    assert torch.equal(chosen[7:], slots[scores[7:].topk(8).indices.sort().values].int())


def test_top_k_takes_the_earliest_of_equals(device):
    scores = random(3, 70_000, device=device).float().mul(4).round()
    exact = scores.sort(descending=True, stable=True).indices[:, :2048].sort().values
    assert torch.equal(st.top_k(scores, 2048), exact.int())


def test_no_tokens(device):
    query, cache = random(0, HEADS, 576, device=device), empty_cache(torch.bfloat16, device)
    slots = st.top_k(torch.zeros(0, 9, device=device), 4)
    assert st.sparse_latent_attention(query, cache, slots, scale=1).shape == (0, HEADS, 512)
    keys = random(8, 1, 64, device=device)
    assert st.sparse_attention(query[..., :64], keys, keys, slots).shape == (0, HEADS, 64)
    assert st.head_linear(query[..., :64], random(HEADS * 8, 64, device=device)).shape == (
        0,
        HEADS,
        8,
    )


def test_a_slot_outside_the_cache_is_raised(device):
    query, cache = random(1, HEADS, 576, device=device), empty_cache(torch.bfloat16, device)
    with pytest.raises(sluice.Error, match="page"):
        st.sparse_latent_attention(query, cache, integers([[0, 64]], device), scale=1)
        st.synchronize()


def test_bad_operands_are_named():
    query, cache, one = (
        random(1, HEADS, 576),
        empty_cache(torch.bfloat16, "cpu"),
        integers([[1]], "cpu"),
    )
    for call, text in [
        (
            lambda: st.latent_attention(query[..., :320], cache, one, one[0], scale=1),
            "query: expected a last axis of latent_dim, 512",
        ),
        (
            lambda: st.latent_attention(query, cache[..., :512], one, one[0], scale=1),
            "cache: expected",
        ),
        (lambda: st.sparse_latent_attention(query, cache, one[0], scale=1), "slots: expected"),
        (lambda: st.head_linear(query[..., :64], random(100, 64)), "weight: expected as many rows"),
        (lambda: st.top_k(random(2, 9), 4), "scores: expected f32"),
        (lambda: st.top_k(torch.zeros(2, 9), 5000), "k: expected"),
    ]:
        with refused(text):
            call()


def sparse_layer(x, weight, cache, index_keys, index_scales):
    """Calls every operator, on [tokens, 2, 128]."""
    slots = torch.arange(x.shape[0], device=x.device)
    table, length = torch.arange(2, device=x.device)[None], slots[-1:] + 1
    absorbed = st.write_latents(
        x[:, 0], cache, slots, latent_dim=64, query=x, weight=weight.repeat(2, 1)
    )
    queries = st.write_indexer(x[:, 1], x, x[..., 0], index_keys, index_scales, slots)
    scores, lengths, _ = st.indexer_scores(*queries, index_keys, index_scales, table, length)
    chosen = st.top_k(scores, 4, lengths)
    latents = st.sparse_latent_attention(absorbed, cache, chosen, scale=0.1, latent_dim=64)
    rows = st.gather_latents(
        cache, table, torch.cat([slots[:1], length]), x.shape[0], latent_dim=64
    )
    return st.head_linear(latents, weight), st.sparse_attention(
        x, rows[:, None], rows[:, None], chosen
    )


def layer_state(device):
    index_keys = torch.zeros(2, PAGE, 128, dtype=FP8, device=device)
    return (
        random(64, 64, device=device),
        random(2, PAGE, 128, device=device),
        index_keys,
        torch.zeros(2, PAGE, device=device),
    )


def test_every_operator_passes_opcheck(device, monkeypatch):
    # opcheck looks for undeclared writes with allclose, which takes no FP8.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )
    calls = operator_calls(sparse_layer, random(5, 2, 128, device=device), *layer_state(device))
    assert len(calls) == 8
    for op, args in calls.items():
        torch.library.opcheck(op, args)


def test_one_compiled_graph_serves_every_number_of_tokens(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(sparse_layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in (5, "default"), (19, "fail_on_recompile"):
        x = random(tokens, 2, 128, device=device)
        with torch.compiler.set_stance(stance):
            outputs = compiled(x, *layer_state(device))
        assert all(map(torch.equal, outputs, sparse_layer(x, *layer_state(device))))


def test_a_capture_with_no_warm_up(cuda):
    x, state = random(20, 2, 128, device="cuda"), layer_state("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = sparse_layer(x, *state)
    for seed in range(2):
        x.copy_(random(20, 2, 128, seed=seed))
        graph.replay()
        assert all(map(torch.equal, outputs, sparse_layer(x, *layer_state("cuda"))))
