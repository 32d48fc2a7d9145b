"""The quantisers, the dequantiser and look-up, against PyTorch's arithmetic."""

import pytest
from api_support import random, random_fp4, refused, sluice, torch

DType, ScaleSpan, WeightFormat = sluice.DType, sluice.ScaleSpan, sluice.WeightFormat
M, K = 256, 384


def on_cpu(tensor):
    return torch.from_dlpack(tensor).cpu()


def assert_codes(codes, quotients):
    expected = quotients.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(on_cpu(codes).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(
    ("fmt", "span", "height", "width"),
    [
        (WeightFormat.FP8, ScaleSpan.Row, 1, K),
        (WeightFormat.FP8, ScaleSpan.Tensor, M, K),
        (WeightFormat.FP8Block, ScaleSpan.Row, 1, 128),
        (WeightFormat.FP8Block, ScaleSpan.Block, 128, 128),
    ],
)
def test_fp8_has_pytorchs_bits(stream, device, fmt, span, height, width, power_of_two):
    x = random(M, K)
    scales = x.float().abs().view(-1, height, K // width, width).amax((1, 3)) / 448
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    options = {"span": span, "power_of_two": power_of_two}
    plan = sluice.QuantizePlan(stream, format=fmt, k=K, max_rows=M, **options)
    output = plan.allocate_output(M)
    plan.execute(stream, input=x.to(device), output=output)

    plain = sluice.MatrixView(format=WeightFormat.BF16, codes=x)
    for matrix in output, sluice.quantize(plain, fmt, **options):
        assert torch.equal(on_cpu(matrix.scales).view_as(scales), scales)
        assert_codes(matrix.codes, x.float() / torch.kron(scales, torch.ones(height, width)))


def test_a_given_scale_and_pytorchs_tensors_as_the_output(stream, device):
    x, codes = random(5, K), torch.zeros(M, K, dtype=torch.uint8, device=device)
    scale = torch.tensor(0.003, device=device)
    output = sluice.MatrixView(format=WeightFormat.FP8, codes=codes, scales=scale)
    spec = sluice.QuantizeSpec(
        format=WeightFormat.FP8, k=K, max_rows=M, span=ScaleSpan.Tensor, given_scale=True
    )
    plan = sluice.QuantizePlan(stream, spec)
    assert plan.spec() == spec
    with refused(f"output: expected fp8[5, {K}]"):
        plan.execute(stream, input=x.to(device), output=output)
    plan.execute(stream, input=x.to(device), output=sluice.slice_rows(output, 0, 5))
    assert_codes(codes[:5], x.float() / scale.cpu())
    assert not codes[5:].any()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_dequantise_and_look_up(stream, device, name):
    matrix, values = random_fp4(name, 9, K)
    table, output = sluice.upload(stream, matrix), torch.empty(9, K, device=device)
    plan = sluice.DequantizePlan(stream, format=table.format, output=DType.F32)
    plan.execute(stream, input=table, output=output)
    assert torch.equal(output.cpu(), values.float())

    ids = torch.tensor([8, 0, 8, 9, -100], device=device)
    plan = sluice.EmbeddingPlan(stream, format=table.format, output=DType.F32)
    plan.execute(stream, table=table, ids=ids, output=output[:5])
    with refused("EmbeddingPlan met the fault RowIndex", sluice.ErrorCode.PlanFault):
        stream.synchronize()
    assert torch.equal(output[:3].cpu(), values[[8, 0, 8]].float())
    assert not output[3:5].any()
