"""Rows that stay in FP8 between sluice.torch's kernels, and the gated layers that write them."""

import pickle

import pytest
from api_support import random, refused, torch
from torch_support import assert_near, operator_calls, plain_linear, random_experts, st

FP8 = torch.float8_e4m3fn
functional = torch.nn.functional
GATES = {
    None: lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate) * up,
    "clamped-swiglu": lambda gate, up: (
        gate.clamp(max=0.5) * (1.702 * gate.clamp(max=0.5)).sigmoid() * (up.clamp(-0.5, 0.5) + 1)
    ),
}
HIDDEN, INNER = 256, 128


def exact(tensor):
    return tensor.cpu().double()


def values_of(codes, scales):
    """With one scale, one for each row, or one for each 128 of its values."""
    if scales.numel() > 1 and scales.shape[-1] > 1:
        scales = scales.repeat_interleave(128, -1)[..., : codes.shape[-1]]
    return exact(codes) * exact(scales)


def rounded(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8).double() * scale


def product(layer, values):
    return values @ exact(layer.dequantize(torch.float32)).T + exact(layer.bias)


def linear(device, format, n=2 * INNER, k=HIDDEN, takes_fp8=True, **options):
    layer = st.Linear.from_linear(plain_linear(n, k, device=device), format, **options)
    st.use_fp8_inputs_(layer, takes_fp8, w8a8=True)
    return layer


def fp8_experts(device, format, **options):
    gate, up = random(2, 4, INNER, HIDDEN) / 16
    down = random(4, HIDDEN, INNER, seed=1) / 8
    experts = st.Experts(gate, up, down, format=format, device=device, **options)
    assert st.use_fp8_inputs_(experts, w8a8=True) == [""]
    return experts


def routes(device, *leading):
    weights, ids = random(*leading, 4, dtype=torch.float32, seed=2).softmax(-1).topk(2)
    return ids.to(device), weights.to(device)


def mixed(experts, values, ids, weights, inner_scale):
    """Without an `inner_scale`, the rows between the GEMMs are not rounded."""
    total = torch.zeros_like(values)
    for index in range(experts.num_experts):
        own = {k: exact(st.dequantize(x, torch.float32)) for k, x in experts.expert(index).items()}
        inner = GATES[None](values @ own["gate"].T, values @ own["up"].T)
        inner = inner if inner_scale is None else rounded(inner, inner_scale)
        total += exact(weights * (ids == index)).sum(-1, keepdim=True) * (inner @ own["down"].T)
    return total


def fp8_input(device, *shape, columns=1):
    """Scales differ widely, so that a wrong one shows."""
    scales = random(*shape[:-1], columns, dtype=torch.float32, seed=3).exp() / 100
    return (50 * random(*shape)).to(FP8).to(device), scales.to(device)


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_gated_layer(device, format, activation):
    layer = linear(device, format, takes_fp8=False, gated=True)
    x = random(2, 3, HIDDEN, device=device)
    expected = GATES[activation](*product(layer, exact(x)).chunk(2, -1))
    assert_near(layer(x, activation=activation, limit=0.5), expected)


def test_a_gated_layer_is_joined_saved_and_moved(device):
    gate, up = random(2, INNER, HIDDEN) / 16
    layer, x = st.Linear([gate, up], gated=True).to(device), random(3, HIDDEN, device=device)
    assert_near(layer(x), GATES[None](exact(x) @ exact(gate).T, exact(x) @ exact(up).T))
    assert (layer.out_features, layer.weight.shape) == (INNER, (2 * INNER, HIDDEN))
    assert torch.equal(layer.weight.cpu(), torch.cat([gate, up]))
    assert "gated=True" in repr(layer)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    other = st.Linear([up, gate], gated=True, device=device)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("format", [None, "mxfp4", "fp8"])
def test_an_activation_writes_fp8(device, format, gated):
    layer = linear(device, format, takes_fp8=False, gated=gated)
    x = random(2, 9, HIDDEN, device=device)
    sums = product(layer, exact(x))
    expected = GATES[None](*sums.chunk(2, -1)) if gated else sums.relu().square()
    for scale in (0.01, 0.001):  # The second saturates.
        codes = layer(x, activation=None if gated else "relu2", output_scale=scale)
        assert codes.dtype == FP8
        # Half a step of e4m3, and a little for the error of the GEMM and the activation.
        unrounded = (expected / scale).clamp(-448, 448)
        torch.testing.assert_close(exact(codes), unrounded, rtol=2**-4 + 2**-7, atol=5e-4 / scale)
    assert exact(codes).max() == 448


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8-block"])
def test_a_layer_reads_rows_with_their_scales(device, format, rows):
    layer = linear(device, format)
    codes, scales = fp8_input(device, 2, rows, HIDDEN, columns=2 if format == "fp8-block" else 1)
    output = layer(codes, input_scale=scales)
    assert output.dtype == torch.bfloat16
    assert_near(output, product(layer, values_of(codes, scales)))
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(codes, input_scale=scales), output)
    assert layer(codes[:0], input_scale=scales[:0]).shape == (0, rows, 2 * INNER)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_one_scale_serves_rows_that_are_not_aligned(device, dtype):
    layer = linear(device, "fp8", k=72).to(dtype)
    codes = fp8_input(device, 5, 75)[0][:, 3:]
    for scale in (0.02, torch.tensor(0.02, device=device)):
        output = layer(codes, input_scale=scale)
        assert output.dtype == dtype
        assert_near(output, product(layer, exact(codes) * 0.02))


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_w8a8_rounds_other_rows_and_can_be_taken_back(device, format):
    layer, x = linear(device, format), random(5, HIDDEN, device=device)
    matrix = st.quantize(x, format)
    assert_near(layer(x), product(layer, values_of(matrix.codes, matrix.scales)))
    assert torch.equal(layer(matrix.codes, input_scale=matrix.scales), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert st.use_fp8_inputs_(layer) == []
    assert torch.equal(layer(x), linear(device, format, takes_fp8=False)(x))


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_the_norm_writes_fp8(device, format):
    x, residual = random(2, 2, 3, 320, device=device)
    weight = random(320, device=device, seed=1)
    result = st.fp8_rms_norm(x, weight, residual=residual, format=format, return_output=True)
    expected = functional.rms_norm(exact(x + residual), [320], exact(weight), 1e-6)
    assert torch.equal(result.sum, x + residual)
    assert_near(result.output, expected)
    blocks = exact(result.output).abs().split(128 if format == "fp8-block" else 320, -1)
    assert_near(result.scales, torch.stack([each.amax(-1) / 448 for each in blocks], -1), 1e-6)
    assert_near(values_of(result.codes, result.scales), expected, 2**-5)
    alone = st.fp8_rms_norm(x + residual, weight, format=format)
    assert alone.output is None and alone.sum is None
    assert torch.equal(exact(alone.codes), exact(result.codes))
    assert st.fp8_rms_norm(x[:0], format=format).codes.shape == (0, 3, 320)


@pytest.mark.parametrize("tokens", [1, 3, 150])
@pytest.mark.parametrize(
    ("format", "inner_scale"),
    [("mxfp4", 0.004), ("fp8", 0.004), ("fp8", None), ("fp8-block", None)],
)
def test_experts_read_rows_with_their_scales(device, format, inner_scale, tokens):
    experts, chosen = fp8_experts(device, format), routes(device, 1, tokens)
    codes, scales = fp8_input(device, 1, tokens, HIDDEN, columns=2 if format == "fp8-block" else 1)
    shared = random(1, tokens, HIDDEN, device=device) / 8
    options = {"inner_scale": inner_scale, "shared_output": shared}
    output = experts(codes, *chosen, input_scale=scales, **options)
    assert output.dtype == torch.bfloat16
    expected = mixed(experts, values_of(codes, scales), *chosen, inner_scale) + exact(shared)
    assert_near(output, expected, 2**-5 if inner_scale else 0.05)


def test_experts_take_each_scale_alone(device):
    experts, chosen = fp8_experts(device, "mxfp4"), routes(device, 5)
    codes, x = fp8_input(device, 5, HIDDEN)[0], random(5, HIDDEN, device=device)
    expected = mixed(experts, exact(codes) * 0.02, *chosen, None)
    assert_near(experts(codes, *chosen, input_scale=0.02), expected, 0.05)
    matrix = st.quantize(x, "fp8")
    expected = mixed(experts, values_of(matrix.codes, matrix.scales), *chosen, 0.002)
    assert_near(experts(x, *chosen, inner_scale=0.002), expected, 2**-5)


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_w8a8_experts_whose_activation_is_a_function(device, format):
    experts, chosen = fp8_experts(device, format, activation=GATES[None]), routes(device, 5)
    x = random(5, HIDDEN, device=device)
    matrix = st.quantize(x, format)
    expected = mixed(experts, values_of(matrix.codes, matrix.scales), *chosen, None)
    assert_near(experts(x, *chosen), expected, 0.05)


def test_blocks_that_fp8_tensor_cores_cannot_scale_keep_their_inputs():
    short, tall, by_row = (
        st.quantize(random(n, 128), "fp8-block", span=span)
        for n, span in ((32, "block"), (64, "block"), (64, "row"))
    )
    layers = [st.Linear(each) for each in ([short, tall], by_row, [tall, short])]
    model = torch.nn.Sequential(*layers, st.Linear(short, gated=True))
    assert st.use_fp8_inputs_(model, w8a8=True) == ["2"]


def test_a_whole_block_compiles_and_quantises_nothing_apart(device):
    up, down = linear(device, "mxfp4", gated=True), linear(device, "fp8", HIDDEN, INNER)
    experts = fp8_experts(device, "mxfp4")

    def block(x):
        rows = st.fp8_rms_norm(x, residual=x, return_output=True)
        inner = up(rows.codes, input_scale=rows.scales, output_scale=0.01)
        options = {"inner_scale": 0.02, "shared_output": down(inner, input_scale=0.01)}
        chosen = st.route(rows.output[..., :4], 2)
        return experts(rows.codes, *chosen, input_scale=rows.scales, **options)

    x = random(5, HIDDEN, device=device)
    calls = operator_calls(block, x) | operator_calls(lambda: up(x, output_scale=0.01))
    assert {op._opname for op in calls} == {"fp8_rms_norm", "linear", "route", "moe"}
    for op, args in calls.items():
        torch.library.opcheck(op, args)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    assert torch.equal(compiled(x), block(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = random(19, HIDDEN, device=device)
        assert torch.equal(compiled(x), block(x))


def test_a_chain_is_captured(cuda):
    up, down = linear("cuda", "mxfp4", gated=True), linear("cuda", "fp8", HIDDEN, INNER)

    def chain(x):
        codes, scales, _, _ = st.fp8_rms_norm(x)
        return down(up(codes, input_scale=scales, output_scale=0.01), input_scale=0.01)

    x, graph = random(5, HIDDEN, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = chain(x)
    x.copy_(random(5, HIDDEN, seed=1))
    graph.replay()
    assert torch.equal(output, chain(x))


def test_a_layer_refuses(device):
    layer, gated = linear(device, "mxfp4"), linear(device, "mxfp4", gated=True)
    x, (codes, scales) = random(5, HIDDEN, device=device), fp8_input(device, 5, HIDDEN)
    with refused("input_scale: expected the scales of the input float8_e4m3fn[5, 256], got none"):
        layer(codes)
    with refused("input: expected float8_e4m3fn beside an input_scale, got bfloat16[5, 256]"):
        layer(x, input_scale=scales)
    with refused("input: expected bfloat16, or fp8 weights that use_fp8_inputs_ has moved"):
        linear(device, "fp8", takes_fp8=False)(codes, input_scale=scales)
    for bad, got in ((scales[:4], "float32[4, 1]"), (scales.half(), "float16[5, 1]")):
        with refused(
            f"input_scale: expected float32[..., 1] for 5 rows of fp8, or one value, got {got}"
        ):
            layer(codes, input_scale=bad)
    with refused("input_scale: expected float32[..., 2] for 5 rows of fp8-block, got float32[1]"):
        linear(device, "fp8-block")(codes, input_scale=0.5)
    with refused(f"input_scale: expected a tensor on {codes.device}, got one on meta"):
        layer(codes, input_scale=scales.to("meta"))
    with refused("output_scale: expected none unless the layer is gated or ends in relu2, got 0.5"):
        layer(x, output_scale=0.5)
    with refused("output_scale: expected a number, got a tensor, float32[1]"):
        gated(x, output_scale=scales[0])
    with refused("output_scale: expected"):
        gated(x, output_scale=0.0)
    with refused("activation: expected relu2 or None for a layer that is not gated, got 'geglu'"):
        layer(x, activation="geglu")
    with refused("for a gated layer, got 'relu2'"):
        gated(x, activation="relu2")
    with refused("weight: expected as many gate rows as up rows, got [16, 8] and [32, 8]"):
        st.Linear([random(16, 8), random(32, 8)], gated=True)
    with refused("format: expected fp8 or fp8-block, got 'nvfp4'"):
        st.fp8_rms_norm(x, format="nvfp4")


def test_experts_refuse(device):
    experts, chosen = random_experts(device), routes(device, 5)
    x, (codes, scales) = random(5, 64, device=device), fp8_input(device, 5, 64)
    with refused("input: expected bfloat16, or nvfp4 weights that use_fp8_inputs_ has moved"):
        experts(codes, *chosen, input_scale=scales)
    with refused("inner_scale: expected none unless use_fp8_inputs_ has moved down weights"):
        experts(x, *chosen, inner_scale=0.5)
    st.use_fp8_inputs_(experts)
    with refused("input_scale: expected the scales of the input float8_e4m3fn[5, 64], got none"):
        experts(codes, *chosen)
    with refused("inner_scale: expected a number, got a tensor, float32[1]"):
        experts(x, *chosen, inner_scale=scales[0])
    with refused("inner_scale: expected"):
        experts(x, *chosen, inner_scale=-1.0)
    with refused("shared_gate: expected none beside an FP8 input, got bfloat16[64]"):
        experts(codes, *chosen, input_scale=scales, shared_output=x, shared_gate=x[0])
    with refused("inner_scale: expected none for experts whose activation is a function"):
        random_experts(device, activation=GATES[None])(x, *chosen, inner_scale=0.5)
