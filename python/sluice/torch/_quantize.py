"""Rounding tensors to a format, and reading them back."""

import math
from collections.abc import Sequence
from dataclasses import replace

import sluice
import torch
from torch import Tensor

from ._matrix import FP4_FORMATS, PLAIN_DTYPES, Matrix, format_name, operator_arguments
from ._runtime import aligned, bucket, describe, operator, refuse, require_axes, rows_of, run

# The values of a row that share a scale; 0 for all of them.
SCALE_BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8-block": 128, "fp8": 0}
_BAND_VALUES = 1 << 22
_SPANS = {
    "row": sluice.ScaleSpan.Row,
    "block": sluice.ScaleSpan.Block,
    "tensor": sluice.ScaleSpan.Tensor,
}


def _allocate_parts(input: Tensor, format: str, span: str) -> tuple[Tensor, Tensor, Tensor]:
    """One-byte parts are uint8, since few of PyTorch's operators take FP8."""
    rows, k = input.shape
    block = SCALE_BLOCKS[format]
    scale_rows = {"row": rows, "block": (rows + 127) // 128, "tensor": 1}[span]
    return (
        input.new_empty((rows, k // 2 if format in FP4_FORMATS else k), dtype=torch.uint8),
        input.new_empty(
            (scale_rows, (k + block - 1) // block if block else 1),
            dtype=torch.float32 if format.startswith("fp8") else torch.uint8,
        ),
        input.new_empty(1 if format == "nvfp4" else 0, dtype=torch.float32),
    )


def _matrix_of(format: str, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Matrix:
    if format == "nvfp4":
        return Matrix(format, codes, scales.view(torch.float8_e4m3fn), global_scale, True)
    return Matrix(format, codes if format == "mxfp4" else codes.view(torch.float8_e4m3fn), scales)


@operator("quantize", _allocate_parts)
def _quantize(input: Tensor, format: str, span: str) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, global_scale = _allocate_parts(input, format, span)
    spec = {
        "format": sluice.parse_weight_format(format),
        "k": input.shape[1],
        "max_rows": bucket(len(input)),
        "input": input.dtype,
        "span": _SPANS[span],
    }
    if len(input) == 0:
        return codes, scales.fill_(1), global_scale.fill_(1)
    output = _matrix_of(format, codes, scales, global_scale).view()
    run(sluice.QuantizePlan, spec, input, input=input.contiguous(), output=output)
    return codes, scales, global_scale


def quantize(input: Tensor, format: str, *, span: str = "row") -> Matrix:
    """Rounds [..., K] to nvfp4, mxfp4, mxfp8, fp8 or fp8-block. Leading axes become the rows.

    `span` says which rows share a scale: "row", "tensor" (fp8) or "block" (128 rows of fp8-block).
    """
    if format not in SCALE_BLOCKS:
        refuse("format", f"one of {', '.join(SCALE_BLOCKS)}", repr(format))
    if span not in _SPANS:
        refuse("span", f"one of {', '.join(_SPANS)}", repr(span))
    require_axes("input", input, "K")
    if not suits(format, input.shape[-1]):
        refuse("input", f"K to be a multiple of {SCALE_BLOCKS[format]}", describe(input))
    return _matrix_of(format, *_quantize(rows_of(input), format, span))


def fp8_rows(input: Tensor, format: str) -> Matrix:
    """For a GEMM, inside an operator. Each row has its scales, and starts on a 16-byte boundary."""
    codes, scales, unused = _quantize(input, format, "row")
    return _matrix_of(format, aligned(codes), scales, unused)


def suits(format: str, k: int) -> bool:
    return format not in ("nvfp4", "mxfp4", "mxfp8") or k % SCALE_BLOCKS[format] == 0


def quantize_weights(
    weights: Sequence[Tensor],
    format: str | sluice.WeightFormat,
    device: torch.device | str | None = None,
) -> list[Matrix]:
    """Weights in any format but INT4. In NVFP4 they share a global scale.

    `device` does the work, a band of rows at a time, and the results lie where the weights do.
    """
    format = format_name(format)
    weights = [Matrix.plain(weight).codes for weight in weights]
    if format in PLAIN_DTYPES:
        return [Matrix.plain(weight.to(PLAIN_DTYPES[format])) for weight in weights]
    largest = max(map(_largest_magnitude, weights))
    return [_quantize_weight(weight, format, largest, device) for weight in weights]


def _largest_magnitude(weight: Tensor) -> float:
    largest = float(torch.stack(weight.aminmax()).abs().max()) if weight.numel() else math.nan
    if not math.isfinite(largest):
        refuse("weight", "finite values", f"{describe(weight)} with none, or with NaN or inf")
    return largest


def _quantize_weight(
    weight: Tensor, format: str, largest: float, device: torch.device | str | None
) -> Matrix:
    k = weight.shape[1]
    if not suits(format, k):
        refuse("weight", f"K to be a multiple of {SCALE_BLOCKS[format]}", describe(weight))
    bands = []
    for rows in weight.split(128 * max(1, _BAND_VALUES // (128 * k))):
        band = rows.to(device)
        if format == "nvfp4":  # One more row gives every band the same global scale.
            band = torch.cat([band, band.new_full((1, k), largest)])
        rounded = quantize(band, format, span="block" if format == "fp8-block" else "row")
        bands.append(rounded.rows(torch.arange(len(rows), device="cpu")).to(weight.device))
    codes, scales = zip(*((band.codes, band.scales) for band in bands), strict=True)
    return replace(bands[0], codes=torch.cat(codes), scales=torch.cat(scales))


def _allocate_values(
    codes: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    group_index: Tensor | None,
    format: str,
    divides: bool,
    group_size: int,
    dtype: torch.dtype,
) -> Tensor:
    return codes.new_empty(Matrix(format, codes, scales, group_size=group_size).shape, dtype=dtype)


@operator("dequantize", _allocate_values)
def _dequantize(
    codes: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    group_index: Tensor | None,
    format: str,
    divides: bool,
    group_size: int,
    dtype: torch.dtype,
) -> Tensor:
    matrix = Matrix(format, codes, scales, global_scale, divides, zeros, group_index, group_size)
    matrix = matrix.to(codes.device)
    view = matrix.view()
    output = codes.new_empty(matrix.shape, dtype=dtype)
    spec = {"format": view.format, "output": dtype}
    run(sluice.DequantizePlan, spec, codes, input=view, output=output)
    return output


def dequantize(matrix: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values, [N, K], on the device of the codes."""
    return _dequantize(*operator_arguments(matrix), dtype)
