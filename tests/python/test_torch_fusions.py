"""sluice.torch's fused cache write and fused routing, against the functions that they join."""

import pytest
from api_support import random, refused, torch
from torch_support import assert_near, operator_calls, random_experts, st

PAGE = 16
TABLE = [[3, 0, 5], [1, 4, 2]]
ROUTINGS = {
    "softmax": {"top_k": 2, "renormalize": True},
    "groups": {"top_k": 2, "scoring": "sigmoid", "groups": 2, "scale": 2.5},
    "shared": {"top_k": 2, "shared_experts": 1, "scale": 0.5},
    "gated": {"top_k": 1, "scoring": "top-k-softmax", "shared_experts": 2, "gates_shared": True},
}
ACTIVATIONS = {"fused": "swiglu", "function": lambda g, u: torch.nn.functional.silu(g) * u}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, **options):
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def new_tokens(device, count, cache=torch.bfloat16):
    """The arguments of append_attention for `count` more tokens of two sequences, and positions."""
    query, key, value = random(2, count, 8, 64, device=device).split([4, 2, 2], 2)
    caches = [random(6, PAGE, 2, 64, dtype=cache, device=device, seed=seed) for seed in (1, 2)]
    table = torch.tensor(TABLE, device=device)
    positions = torch.tensor([[30], [7]], device=device) + torch.arange(count, device=device)
    slots = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
    return [query, key, value, *caches, slots, table, positions[:, -1] + 1], positions


def write_options(kind, device, positions):
    angles = random(3 * PAGE, 32, dtype=torch.float32, device=device, seed=3)
    weight = 1 + random(256, device=device, seed=4) / 4

    def rope(half):
        rows = torch.cat([angles[:, :half].cos(), angles[:, :half].sin()], 1)
        return {"positions": positions, "cos_sin": rows}

    return {
        "plain": {},
        "qwen": rope(32) | {"query_norm": weight[:64], "key_norm": weight[64:128], "eps": 0.1},
        "others": rope(16)
        | {"query_norm": weight, "key_norm": weight[:128], "interleaved": True}
        | {"norms_span_heads": True, "normalizes_values": True},
    }[kind]


def apart(query, key, value, key_cache, value_cache, slots, *pages, write, **options):
    scales = {name: options[name] for name in ("key_scale", "value_scale") if name in options}
    query = st.write_cache(
        key, value, key_cache, value_cache, slots, query=query, **write, **scales
    )
    return st.paged_attention(query, key_cache, value_cache, *pages, **options)


def assert_same_tensors(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(ours.float(), theirs.float())


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("kind", ["plain", "qwen", "others"])
def test_appending_is_a_write_and_then_attention(device, kind, count):
    (ours, positions), (theirs, _) = new_tokens(device, count), new_tokens(device, count)
    write = write_options(kind, device, positions)
    assert_near(st.append_attention(*ours, **write), apart(*theirs, write=write))
    assert_same_tensors(ours, theirs)  # The same caches, and the query as it was.
    st.synchronize()


@pytest.mark.parametrize("count", [1, 5])
def test_appending_to_an_fp8_cache_with_attentions_options(device, count):
    (ours, positions), (theirs, _) = (
        new_tokens(device, count, torch.float8_e4m3fn) for _ in range(2)
    )
    write = write_options("qwen", device, positions)
    options = {"key_scale": 0.5, "value_scale": 0.25, "window": 20, "return_lse": True}
    options["gate"] = random(2, count, 4, device=device, seed=5)
    expected = apart(*theirs, write=write, **options)
    for pair in zip(st.append_attention(*ours, **write, **options), expected, strict=True):
        assert_near(*pair)
    assert_same_tensors(ours, theirs)


def test_appending_to_sequences_of_unequal_shares(device):
    def packed():
        (*new, keys, values, slots, table, lengths), _ = new_tokens(device, 3)
        *new, slots = (each.flatten(0, 1)[2:] for each in (*new, slots))
        return *new, keys, values, slots, table, lengths, torch.tensor([0, 1, 4], device=device)

    ours, theirs = packed(), packed()
    assert_near(st.append_attention(*ours), apart(*theirs, write={}))
    assert_same_tensors(ours, theirs)


def test_compiled_code_sees_what_was_appended(device):
    def step(*arguments, **write):
        *caches, slots = arguments[3:6]
        output = st.append_attention(*arguments, **write)
        return output, *(each.flatten(0, 1)[slots] for each in caches)

    fused = compiled(step, device, dynamic=True)
    for count in (1, 3, 5):
        (ours, positions), (theirs, _) = new_tokens(device, count), new_tokens(device, count)
        write = write_options("qwen", device, positions)
        assert_same_tensors(fused(*ours, **write), step(*theirs, **write))
        assert_same_tensors(ours, theirs)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_cache_that_the_compiled_function_slices_is_written_in_its_place(device, dynamic):
    def write(key, keys, values, layer, slots):
        st.write_cache(key, key, keys[layer], values[layer], slots)

    torch.compiler.reset()
    fused = torch.compile(write, fullgraph=True, dynamic=dynamic)
    key = torch.ones(3, 2, 64, dtype=torch.bfloat16, device=device)
    for pages, layer in (4, 1), (5, 2):
        pools = [key.new_zeros(3, pages, 16, 2, 64) for _ in range(2)]
        fused(key, *pools, layer, torch.arange(3, device=device))
        for pool in pools:
            assert pool.flatten(1).any(1).tolist() == [each == layer for each in range(3)]


def test_bad_new_tokens_are_named(device):
    (query, key, value, *caches, slots, table, lengths), positions = new_tokens(device, 3)

    def append(key=key, value=value, slots=slots, **options):
        st.append_attention(query, key, value, *caches, slots, table, lengths, **options)

    with refused("key: expected [..., 2, 64] for 6 tokens, got bfloat16[3, 2, 64]"):
        append(key=key[0])
    with refused("value: expected [..., 2, 64] for 6 tokens, got bfloat16[2, 3, 2, 32]"):
        append(value=value[..., :32])
    with refused("key: expected the type of the query, bfloat16[2, 3, 4, 64], got float32["):
        append(key=key.float())
    with refused("slots: expected"):
        append(slots=slots[0])
    with refused("cos_sin: expected [positions, rotary_dim], got bfloat16[64]"):
        append(positions=positions, cos_sin=key[0, 0, 0])
    with refused("positions: expected"):
        append(cos_sin=key[0, 0])


def router_output(device, tokens, routing):
    """Inputs and logits for four experts. The logits' rows are apart."""
    columns = 4 - routing.get("shared_experts", 0) + routing.get("gates_shared", False)
    logits = random(tokens, 8, dtype=torch.float32, device=device, seed=9)[:, :columns]
    return random(tokens, 64, device=device), logits


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_experts_route_as_route_does(device, kind, routing):
    experts = random_experts(device, activation=ACTIVATIONS[kind])
    if "groups" in routing:
        routing = routing | {"selection_bias": torch.tensor([0.0, -1, 0.3, 0], device=device)}
    for tokens in (0, 1, 70):
        x, logits = router_output(device, tokens, routing)
        expected = experts(x, *st.route(logits, **routing))
        assert_near(experts(x[None], logits=logits[None], **routing)[0], expected)
    st.synchronize()


@pytest.mark.parametrize("tokens", [1, 5])
def test_logits_beside_the_other_options(device, tokens):
    experts, (x, logits) = random_experts(device, "mxfp4"), router_output(device, tokens, {})
    routes, shared = st.route(logits, 2), {"shared_output": x, "shared_gate": x[0] / 8}
    assert_near(experts(x, logits=logits, top_k=2, **shared), experts(x, *routes, **shared))
    st.use_fp8_inputs_(experts)
    codes, scales, *_ = st.fp8_rms_norm(x)
    expected = experts(codes, *routes, input_scale=scales)
    assert_near(experts(codes, logits=logits, top_k=2, input_scale=scales), expected)


def test_routing_keeps_batch_invariance(device):
    experts, routing = random_experts(device, batch_invariant=True), ROUTINGS["gated"]
    x, logits = router_output(device, 70, routing)
    whole = experts(x, logits=logits, **routing)
    assert torch.equal(experts(x[3], logits=logits[3], **routing), whole[3])


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_shared_expert_of_two_widths_in_the_banks(device, is_gated, tokens):
    gate, up = random(2, 6, 32, 64, device=device, seed=1) / 8
    down = random(6, 64, 32, device=device, seed=2) / 4
    x, logits = random(tokens, 64, device=device), random(tokens, 5, device=device, seed=3)
    wide_gate, wide_up = (x.double() @ each[4:].flatten(0, 1).double().T for each in (gate, up))
    shared = ACTIVATIONS["function"](wide_gate, wide_up) @ torch.cat([*down[4:]], 1).double().T
    if is_gated:
        shared *= logits[:, 4:].double().sigmoid()
    routed = st.Experts(gate[:4], up[:4], down[:4])(x, *st.route(logits[:, :4], 2, scale=2.0))
    routing = {"top_k": 2, "scale": 2.0, "shared_experts": 2, "gates_shared": is_gated}
    experts, logits = st.Experts(gate, up, down), logits[:, : 4 + is_gated]
    assert_near(experts(x, logits=logits, **routing), routed + shared)
    assert_near(experts(x, *st.route(logits, **routing)), routed + shared)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_routing_compiles(device, kind):
    experts, routing = random_experts(device, activation=ACTIVATIONS[kind]), ROUTINGS["gated"]

    def step(x, logits):
        return experts(x, logits=logits, **routing), *st.route(logits, **routing)

    fused = compiled(step, device, dynamic=True)
    for tokens in (1, 5, 30):
        inputs = router_output(device, tokens, routing)
        (output, *routes), (expected, *expected_routes) = fused(*inputs), step(*inputs)
        assert_near(output, expected)
        assert_same_tensors(routes, expected_routes)


def test_bad_routing_is_named(device):
    experts, (x, logits) = random_experts(device), router_output(device, 5, {})
    ids, weights = st.route(logits, 2)
    for text, arguments in {
        "ids: expected a tensor, or logits in its place, got none": {},
        "weights: expected [5, 2], got none": {"ids": ids},
        "logits: expected a tensor beside top_k, got none": {"top_k": 2},
        "top_k: expected 1 or more, got 0": {"logits": logits},
    }.items():
        with refused(text):
            experts(x, **arguments)
    for text, changes in {
        "weights: expected none beside logits, got float32[5, 2]": {"weights": weights},
        "logits: expected [..., 4] for 5 tokens, got float32[4, 4]": {"logits": logits[:4]},
        "logits: expected [..., 3] for 5 tokens, got float32[5, 4]": {"shared_experts": 1},
        "logits: expected bfloat16, float16 or float32, got int32[": {"logits": logits.int()},
        "shared_experts: expected 1 or more with gates_shared, got 0": {"gates_shared": True},
        "shared_experts: expected fewer than the module's 4 experts, got 4": {"shared_experts": 4},
        "selection_bias: expected": {"selection_bias": logits[0, :3]},
    }.items():
        with refused(text):
            experts(x, **{"logits": logits, "top_k": 2} | changes)
    with refused("shared_experts: expected 0 or more, got -3"):
        st.route(logits, 2, shared_experts=-3)


def test_the_operators_pass_opcheck(device):
    experts, routing = random_experts(device), ROUTINGS["gated"]
    x, logits = router_output(device, 5, routing)
    arguments, positions = new_tokens(device, 3)

    def step():
        st.append_attention(*arguments, **write_options("others", device, positions))
        experts(x, logits=logits, **routing)
        st.route(logits, **routing)

    calls = operator_calls(step)
    assert len(calls) == 3
    for op, args in calls.items():
        torch.library.opcheck(op, args)
