"""Every weight format, quantised inputs and the epilogues, against PyTorch's arithmetic."""

import pytest
from api_support import random, sluice, torch

DType, Format = sluice.DType, sluice.WeightFormat
ROWS, N, K = 9, 128, 256


def plain(tensor):
    return sluice.MatrixView(format=Format.BF16, codes=tensor)


def values(matrix):
    return torch.from_dlpack(sluice.dequantize(matrix, DType.F32)).double()


def run(stream, device, weight, width=N, gate=None, **operands):
    plan = sluice.LinearPlan(
        stream, weight=weight.spec(), max_rows=ROWS, output=DType.F32, gate=gate
    )
    output = torch.full((ROWS, width), torch.nan, device=device)
    plan.execute(stream, weight=weight, output=output, **operands)
    return output.cpu().double()


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


# Blockwise weights are rounded to bf16 on their way to the tensor cores.
@pytest.mark.parametrize(
    ("format_", "limit"), [(Format.FP8, 1e-5), (Format.MXFP8, 1e-5), (Format.FP8Block, 2**-8)]
)
def test_fp8_weights_take_bf16_inputs(stream, device, format_, limit):
    matrix, x = sluice.quantize(plain(random(N, K)), format_), random(ROWS, K)
    output = run(stream, device, sluice.pack(stream, matrix), input=x.to(device))
    assert distance(output, x.double() @ values(matrix).T) < limit


# FP8 tensor cores add with about 14 bits.
@pytest.mark.parametrize(
    ("format_", "activation", "limit"),
    [
        (Format.FP8, DType.E4M3, 2**-10),
        (Format.FP8Block, DType.E4M3, 2**-10),
        (Format.MXFP8, DType.E4M3, 1e-5),
        (Format.NVFP4, DType.E2M1, 1e-5),
    ],
)
def test_a_quantiser_feeds_a_product(stream, device, format_, activation, limit):
    matrix, x = sluice.quantize(plain(random(N, K)), format_), random(ROWS, K)
    quantizer = sluice.QuantizePlan(stream, format=format_, k=K, max_rows=ROWS)
    quantized = quantizer.allocate_output(ROWS)
    quantizer.execute(stream, input=x.to(device), output=quantized)
    weight = sluice.pack(stream, matrix, activation=activation)
    output = run(stream, device, weight, quantized_input=quantized, alpha=2)
    rounded = values(sluice.quantize(plain(x), format_, span=sluice.ScaleSpan.Row))
    assert distance(output, 2 * rounded @ values(matrix).T) < limit


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("SwiGLU", lambda g, u: torch.nn.functional.silu(g) * u),
        ("GeGLU", lambda g, u: torch.nn.functional.gelu(g) * u),
        ("GeGLUTanh", lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u),
        (
            "ClampedSwiGLU",
            lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
        ),
    ],
)
def test_joined_gate_and_up_with_bias_and_residual(stream, device, function, expected):
    both, x = random(2 * N, K), random(ROWS, K)
    bias, residual = random(2 * N), random(ROWS, N, dtype=torch.float32)
    weight = sluice.pack(stream, [plain(both[:N]), plain(both[N:])], gating=sluice.Gating.Halves)
    gate = sluice.Gate(function=sluice.GateFunction[function])
    operands = {"input": x, "bias": bias, "residual": residual}
    operands = {name: tensor.to(device) for name, tensor in operands.items()}
    output = run(stream, device, weight, gate=gate, alpha=0.25, beta=3, **operands)
    linear = 0.25 * x.double() @ both.double().T + bias
    assert distance(output, expected(*linear.chunk(2, dim=1)) + 3 * residual) < 1e-5


def test_a_batched_product_of_attention_heads(stream, device):
    query, key = random(ROWS, 4, 64, device=device), random(40, 4, 64, device=device)
    a, b = query.transpose(0, 1), key.transpose(0, 1)
    scores = torch.empty(4, ROWS, 40, device=device)
    plan = sluice.MatmulPlan(
        stream, output=DType.F32, max_batch=4, max_rows=16, n=40, k=64, transpose_b=True
    )
    plan.execute(stream, a=a, b=b, output=scores, alpha=0.125)
    assert distance(scores, a.double() @ b.double().mT / 8) < 1e-5
