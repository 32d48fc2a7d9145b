"""Rows that callers pass in FP8: an e4m3 tensor, and its scales beside it."""

import torch
from torch import Tensor

from ._layout import Layout
from ._matrix import Matrix
from ._quantize import SCALE_BLOCKS
from ._runtime import aligned, describe, refuse, rows_of

E4M3 = torch.float8_e4m3fn


def scale_columns(format: str, k: int) -> int:
    block = SCALE_BLOCKS[format]
    return (k + block - 1) // block if block else 1


def codes_and_scales(input: Tensor, scale: Tensor | float | None) -> tuple[Tensor, Tensor]:
    """For an operator. Codes are uint8 there, since few of PyTorch's operators take FP8."""
    if input.dtype != E4M3:
        refuse("input", "float8_e4m3fn beside an input_scale", describe(input))
    if scale is None:
        refuse("input_scale", f"the scales of the input {describe(input)}", "none")
    if not isinstance(scale, Tensor):
        scale = input.new_full((1,), scale, dtype=torch.float32)
    return input.view(torch.uint8), scale


def require_number(operand: str, scale: object) -> None:
    """An operator would take a tensor too, and wait for the GPU to read it."""
    if isinstance(scale, Tensor):
        refuse(operand, "a number", f"a tensor, {describe(scale)}")


def given_rows(layout: Layout, codes: Tensor, scales: Tensor) -> Matrix:
    """For that weight's GEMM, inside an operator."""
    if not layout.fp8_inputs:
        own = str(layout.activation).removeprefix("torch.")
        expected = f"{own}, or {layout.format} weights that use_fp8_inputs_ has moved to FP8 inputs"
        refuse("input", expected, describe(codes.view(E4M3)))
    format, rows = layout.input_format, aligned(rows_of(codes))
    columns = scale_columns(format, layout.k)
    is_one = format == "fp8" and scales.numel() == 1
    is_by_row = scales.shape[-1:] == (columns,) and scales.numel() == len(rows) * columns
    if scales.dtype != torch.float32 or not (is_one or is_by_row):
        expected = f"float32[..., {columns}] for {len(rows)} rows of {format}"
        refuse("input_scale", expected + ", or one value" * (format == "fp8"), describe(scales))
    if scales.device != codes.device:
        refuse("input_scale", f"a tensor on {codes.device}", f"one on {scales.device}")
    return Matrix(format, rows.view(E4M3), scales.contiguous().view(-1, columns))
