"""A matrix as codes and scales in PyTorch's tensors, laid out as checkpoints have it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sluice
import torch
from torch import Tensor

from ._runtime import borrow, describe, refuse

PLAIN_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
FP4_FORMATS = ("nvfp4", "mxfp4")
_PARTS = ("codes", "scales", "global_scale", "zeros", "group_index")
_FP8_BLOCK = 128
# The nibble of an AWQ word that holds each of its eight rows.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def format_name(format: str | sluice.WeightFormat) -> str:
    """Such as "fp8-block". An unknown name is refused."""
    parsed = sluice.parse_weight_format(format) if isinstance(format, str) else format
    return parsed.name.lower().replace("block", "-block")


def plain_format(dtype: torch.dtype, operand: str = "dtype") -> str:
    for name, own in PLAIN_DTYPES.items():
        if own == dtype:
            return name
    refuse(operand, "bfloat16, float16 or float32", dtype)


@dataclass(frozen=True, eq=False)
class Matrix:
    """W[N, K], where a value is (code - zero) * scale * global scale.

    The parts are those of `sluice.MatrixView`. FP4 codes are uint8 [N, K/2], scales are row-major,
    and INT4 is laid out as compressed-tensors has it.
    """

    format: str
    codes: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    global_scale_divides: bool = False
    zeros: Tensor | None = None
    group_index: Tensor | None = None
    group_size: int = 0

    @staticmethod
    def plain(values: Tensor) -> "Matrix":
        if values.dim() != 2:
            refuse("weight", "[N, K]", describe(values))
        return Matrix(plain_format(values.dtype, "weight"), values.detach())

    @staticmethod
    def from_view(view: sluice.MatrixView) -> "Matrix":
        """Shares the view's memory, unless that has another layout."""
        name = format_name(view.format)
        codes, scales, global_scale, zeros, group_index = (
            None if (part := getattr(view, field)) is None else torch.from_dlpack(part)
            for field in _PARTS
        )
        assert codes is not None
        if scales is not None and name == "int4":
            codes, scales, zeros = _as_compressed_tensors(view, codes, scales, zeros)
        if scales is not None and view.scale_layout == sluice.ScaleLayout.Swizzled:
            columns = view.k() // sluice.scale_block(view.format)
            scales = _unswizzled(scales.view(torch.uint8), view.n(), columns)
        divides = view.global_scale_rule == sluice.GlobalScaleRule.Divide
        size = view.group_size
        return Matrix(
            name, codes, scales, global_scale, divides, zeros, group_index, size
        ).checked()

    def checked(self) -> "Matrix":
        """Refuses parts that do not fit the format, and gives one-byte parts their usual types."""
        matrix = self.map(lambda part: part.detach().contiguous())
        if not matrix.codes.is_meta:
            matrix.view()
        codes, scales = matrix.codes, matrix.scales
        if codes.element_size() == 1:
            codes = codes.view(torch.uint8 if self.format in FP4_FORMATS else torch.float8_e4m3fn)
        if scales is not None and scales.element_size() == 1:
            scales = scales.view(torch.float8_e4m3fn if self.format == "nvfp4" else torch.uint8)
        return replace(matrix, codes=codes, scales=scales)

    @property
    def shape(self) -> tuple[int, int]:
        n, columns = self.codes.shape
        if self.format != "int4" or self.scales is None:
            return n, 2 * columns if self.format in FP4_FORMATS else columns
        grouped = self.scales.shape[1] * self.group_size  # The last word may end in padding.
        return n, grouped if 8 * columns - 8 < grouped < 8 * columns else 8 * columns

    def view(self) -> sluice.MatrixView:
        """For Sluice's plans. It borrows the tensors, so keep this matrix alive."""
        rule = sluice.GlobalScaleRule
        parts: dict[str, Any] = {name: borrow(part) for name, part in self._parts().items()}
        return sluice.MatrixView(
            format=sluice.parse_weight_format(self.format),
            global_scale_rule=rule.Divide if self.global_scale_divides else rule.Multiply,
            group_size=self.group_size,
            **parts,
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        return replace(self, **{name: function(part) for name, part in self._parts().items()})

    def as_bytes(self) -> "Matrix":
        """With FP8 parts as uint8, since pickle and many of PyTorch's operators take no FP8."""
        return self.map(lambda part: part.view(torch.uint8) if part.element_size() == 1 else part)

    def to(self, device: torch.device | str) -> "Matrix":
        """On that device, with contiguous parts."""
        return self.map(lambda part: part.detach().to(device).contiguous())

    def rows(self, index: Tensor) -> "Matrix":
        """Those rows, with the same values exactly."""
        first, count, n = int(index[0]), len(index), self.shape[0]
        is_run = torch.equal(index, torch.arange(first, first + count, device=index.device))
        if is_run and count == n:
            return self
        taken = slice(first, first + count) if is_run else index
        scales, zeros = self.scales, self.zeros
        if scales is not None and self.format == "fp8-block" and len(scales) != n:
            if is_run and first % _FP8_BLOCK == 0:
                scales = scales[first // _FP8_BLOCK : -(-(first + count) // _FP8_BLOCK)]
            else:
                scales = scales[index // _FP8_BLOCK]  # Blocks of one row.
        elif scales is not None and scales.numel() > 1:
            scales = scales[taken]
        if zeros is not None:
            zeros = _words(_nibbles(zeros.T)[:, taken]).T
        return replace(self, codes=self.codes[taken], scales=scales, zeros=zeros)

    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _PARTS if getattr(self, name) is not None}


def operator_arguments(matrix: Matrix) -> tuple[object, ...]:
    """Its parts and then its settings, since an operator takes no Matrix."""
    matrix = matrix.as_bytes()
    parts = matrix.codes, matrix.scales, matrix.global_scale, matrix.zeros, matrix.group_index
    return *parts, matrix.format, matrix.global_scale_divides, matrix.group_size


def _nibbles(words: Tensor) -> Tensor:
    """int32 [R, C] as uint8 [R, 8 C], lowest nibble first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)


def _words(nibbles: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[1] % 8)).contiguous()
    return (padded[:, 0::2] | padded[:, 1::2] << 4).contiguous().view(torch.int32)


def _as_compressed_tensors(
    view: sluice.MatrixView, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    layout = view.int4_layout
    if layout == sluice.Int4Layout.CompressedTensors:
        return codes, scales, zeros
    if layout == sluice.Int4Layout.AWQ:

        def in_order(words: Tensor) -> Tensor:
            return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)

        codes = _words(in_order(codes).T).T
        zeros = None if zeros is None else _words(in_order(zeros))
    elif layout == sluice.Int4Layout.GPTQ and zeros is not None:
        zeros = (zeros.long() + 0x11111111).int()
    return codes.T.contiguous(), scales.T, None if zeros is None else zeros.T.contiguous()


def _unswizzled(scales: Tensor, rows: int, columns: int) -> Tensor:
    bands, groups = -(-rows // 128), -(-columns // 4)
    tiles = scales.flatten()[: bands * groups * 512].view(bands, groups, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(128 * bands, 4 * groups)[:rows, :columns]
