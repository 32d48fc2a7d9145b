"""Matrices, quantising and checkpoints."""

import os
import signal

import numpy as np
import pytest
from api_support import fp4_values, random, random_fp4, refused, sluice, torch
from test_checkpoint_commands import save_random

DType, WeightFormat = sluice.DType, sluice.WeightFormat
SHAPES = {"embed_tokens.weight": (8, 64), "up_proj.weight": (8, 64), "down_proj.weight": (4, 32)}


@pytest.fixture
def checkpoint(tmp_path):
    save_random(tmp_path / "plain.safetensors", SHAPES)
    return sluice.Checkpoint.open(tmp_path / "plain.safetensors")


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_values_agree_with_pytorch(name):
    matrix, values = random_fp4(name, 5, 64)
    assert (matrix.n(), matrix.k()) == (5, 64)
    assert torch.equal(torch.from_dlpack(sluice.dequantize(matrix, DType.F32)), values.float())
    assert torch.equal(torch.from_dlpack(sluice.decode_row(matrix, 3)), values[3])


def test_every_format_is_bound():
    with pytest.raises(sluice.Error) as caught:
        sluice.parse_weight_format("")
    names = str(caught.value).removeprefix("format: expected one of ").split(", ")[:-1]
    assert [sluice.parse_weight_format(name) for name in names] == list(WeightFormat)


def test_the_int4_fields_reach_the_matrix():
    matrix = sluice.MatrixView(
        format=WeightFormat.INT4,
        codes=np.full((1, 8), 0x76543210, np.int32),
        scales=np.repeat(np.float32([[1], [10]]), 8, axis=1),
        zeros=np.full((2, 1), 0x11111111, np.int32),
        group_index=np.int32([0, 1] * 4),
        group_size=4,
        int4_layout=sluice.Int4Layout.GPTQv2,
    )
    assert np.from_dlpack(sluice.decode_row(matrix, 5)).tolist() == [-1, 0, 1, 20, 3, 40, 5, 60]


def test_quantize_rounds_to_the_nearest_code():
    weight = random(6, 64)
    plain = sluice.MatrixView(format=WeightFormat.BF16, codes=weight)
    assert (plain.scales, sluice.largest_magnitude(plain)) == (None, weight.abs().max().item())
    matrix = sluice.quantize(plain, WeightFormat.NVFP4, largest_magnitude=8)
    assert matrix.global_scale_rule == sluice.GlobalScaleRule.Divide
    divisor = torch.from_dlpack(matrix.global_scale).item()
    assert divisor == 448 * 6 / 8

    scales = torch.from_dlpack(matrix.scales).double().repeat_interleave(16, 1) / divisor
    wanted, every_code = weight / scales, fp4_values(torch.arange(16))
    nearest = (wanted[..., None] - every_code).abs().amin(-1)
    chosen = (wanted - fp4_values(torch.from_dlpack(matrix.codes))).abs()
    torch.testing.assert_close(chosen, nearest, rtol=0, atol=2**-20)


def test_fp8_options_reach_the_quantiser():
    weight = random(6, 64)
    plain = sluice.MatrixView(format=WeightFormat.BF16, codes=weight)
    matrix = sluice.quantize(
        sluice.slice_rows(plain, 2, 5),
        WeightFormat.FP8,
        span=sluice.ScaleSpan.Tensor,
        power_of_two=True,
        scale_dtype=DType.BF16,
    )
    scale = torch.from_dlpack(matrix.scales)
    expected = (weight[2:5].float().abs().max() / 448).log2().ceil().exp2()
    assert (scale.dtype, scale.item()) == (torch.bfloat16, expected.item())
    codes = (weight[2:5] / expected).to(torch.float8_e4m3fn)
    assert torch.equal(torch.from_dlpack(matrix.codes).view(torch.uint8), codes.view(torch.uint8))


def test_a_matrix_is_checked_when_it_is_made():
    with refused("scales: expected"):
        sluice.MatrixView(format=WeightFormat.NVFP4, codes=np.zeros((2, 8), np.uint8))
    with refused("codes: expected a DLPack tensor"):
        sluice.MatrixView(format=WeightFormat.NVFP4, codes="codes")


def test_a_tensor_outlives_its_checkpoint(tmp_path):
    path = tmp_path / "one.safetensors"
    tensors = save_random(path, SHAPES)
    checkpoint = sluice.Checkpoint.open(str(path))
    assert (checkpoint.tensor_names(), checkpoint.files()) == (sorted(SHAPES), [path])
    assert checkpoint.tensor_info("up_proj.weight").shape == [8, 64]
    array = np.from_dlpack(checkpoint.tensor("up_proj.weight"))
    del checkpoint
    assert np.array_equal(array, tensors["up_proj.weight"]) and not array.flags.writeable


def test_a_path_that_is_not_utf8_is_reported(tmp_path):
    with refused("absent-\\xff", sluice.ErrorCode.Io):
        sluice.Checkpoint.open(tmp_path / os.fsdecode(b"absent-\xff"))


def test_a_model_is_quantised_and_restored(checkpoint, tmp_path):
    steps = []
    report = sluice.quantize_checkpoint(
        checkpoint,
        tmp_path / "small",
        format=WeightFormat.MXFP4,
        ignore=["down_*"],
        progress=lambda done, total: steps.append((done, total)),
    )
    assert (report.converted, steps[-1]) == (["up_proj"], (report.size_bytes, report.size_bytes))
    assert {layer.name for layer in report.kept} == {"embed_tokens", "down_proj"}

    small = sluice.Checkpoint.open(tmp_path / "small")
    assert (small.scheme(), small.folder()) == ("compressed-tensors", tmp_path / "small")
    assert small.activation_scale("up_proj") is None
    sluice.dequantize_checkpoint(small, tmp_path / "back", dtype=DType.F32)
    restored = sluice.Checkpoint.open(tmp_path / "back").tensor("up_proj.weight")
    direct = sluice.quantize(checkpoint.matrix("up_proj"), WeightFormat.MXFP4)
    assert np.array_equal(
        np.from_dlpack(restored), np.from_dlpack(sluice.dequantize(direct, DType.F32))
    )


def test_an_interrupt_abandons_a_conversion(checkpoint, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sluice.quantize_checkpoint(
            checkpoint, tmp_path / "small", progress=lambda *_: signal.default_int_handler(2, None)
        )
    assert not (tmp_path / "small").exists()
