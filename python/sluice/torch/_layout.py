"""What an operator must know of packed bytes, as text that can stand in a traced graph."""

import functools
from collections.abc import Sequence
from typing import Any

import sluice
import torch
from torch import Tensor

from ._matrix import FP4_FORMATS, PLAIN_DTYPES, Matrix, plain_format
from ._runtime import borrow, describe, refuse

_MOST_HANDLES = 4096
W4A8_FORMATS = (*FP4_FORMATS, "int4")
FP8_FORMATS = ("fp8", "fp8-block")


class Layout:
    """Of a weight or, if `matrices` is not 0, a bank."""

    def __init__(self, text: str) -> None:
        self.format, activation, *numbers = text.split()
        self.fp8_inputs = numbers.pop() == "1"
        self.n, self.k, group_size, self.act_order, is_gated, self.matrices = map(int, numbers)
        self.is_gated = bool(is_gated)
        self.width = self.n // 2 if is_gated else self.n
        self.activation = PLAIN_DTYPES[activation]
        # Of the rows that its GEMM reads, if they are quantised.
        self.input_format = "fp8-block" if self.format == "fp8-block" else "fp8"
        weight = sluice.WeightSpec(
            format=sluice.parse_weight_format(self.format),
            n=self.n,
            k=self.k,
            activation=torch.float8_e4m3fn if self.fp8_inputs else self.activation,
            gating=sluice.Gating.Halves if is_gated else sluice.Gating.Off,
            group_size=group_size,
            act_order=bool(self.act_order),
        )
        self.spec: Any = (
            sluice.BankSpec(weight=weight, matrices=self.matrices) if self.matrices else weight
        )
        self._handles: dict[tuple[int, int], Any] = {}

    def size_bytes(self, device: torch.device) -> int:
        is_gpu = device.type == "cuda"
        where = sluice.Device.cuda(device.index) if is_gpu else sluice.Device.host()
        return sluice.packed_bytes(self.spec, where)

    def wrap(self, packed: Tensor) -> Any:
        """A PackedWeight or PackedBank. It is only an address, so it serves any tensor there."""
        key = packed.data_ptr(), packed.nbytes
        if (handle := self._handles.get(key)) is None:
            if len(self._handles) >= _MOST_HANDLES:
                self._handles.clear()
            kind = sluice.PackedBank if self.matrices else sluice.PackedWeight
            handle = self._handles[key] = kind(self.spec, borrow(packed))
        return handle

    def require_activation(self, input: Tensor) -> None:
        """A quantised weight, whose GEMM has 16-bit inputs, also takes f32 and rounds it."""
        is_rounded = input.dtype == torch.float32 and self.format not in PLAIN_DTYPES
        if input.dtype != self.activation and not is_rounded:
            own = str(self.activation).removeprefix("torch.")
            refuse("input", f"the module's type, {own}, which .to() changes", describe(input))

    def as_activation(self, input: Tensor) -> Tensor:
        self.require_activation(input)
        return input.to(self.activation)


parse_layout = functools.cache(Layout)


def _suits_fp8(parts: Sequence[Matrix], is_gated: bool) -> bool:
    """Whether the weight's scales change only where a GEMM on FP8 tensor cores can apply them."""
    first = parts[0]
    if first.format != "fp8-block":
        has_whole_steps = first.group_size % 32 == 0 or first.group_size >= first.shape[1]
        return has_whole_steps and first.group_index is None
    heights = [each.shape[0] for each in parts]
    has_row_blocks = any(x.scales is not None and len(x.scales) == len(x.codes) > 1 for x in parts)
    is_aligned = all(n % 64 == 0 for n in (heights if is_gated else heights[:-1]))
    return is_aligned and not has_row_blocks


def layout_text(
    weights: Sequence[Sequence[Matrix]],
    dtype: torch.dtype,
    is_bank: bool,
    is_gated: bool,
    fp8_input_formats: Sequence[str],
) -> str:
    """Of weights that are each the rows of some matrices, for a module of that type.

    Those in `fp8_input_formats` are packed for FP8 inputs, if they can be.
    """
    first = weights[0][0]
    format, activation = first.format, plain_format(dtype)
    if format in PLAIN_DTYPES:
        format = activation
    elif dtype == torch.float32:
        activation = "bf16"
    n, k = sum(matrix.shape[0] for matrix in weights[0]), first.shape[1]
    act_order = any(parts[0].group_index is not None for parts in weights)
    numbers = n, k, min(first.group_size, k), act_order, is_gated, len(weights) * is_bank
    fp8_inputs = format in fp8_input_formats and all(_suits_fp8(x, is_gated) for x in weights)
    return " ".join([format, activation, *(str(int(x)) for x in (*numbers, fp8_inputs))])
