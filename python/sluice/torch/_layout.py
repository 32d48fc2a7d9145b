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


class Layout:
    """Of a weight or, if `matrices` is not 0, a bank."""

    def __init__(self, text: str) -> None:
        self.format, activation, *numbers = text.split()
        self.fp8_inputs = numbers.pop() == "1"
        self.n, self.k, group_size, self.act_order, is_gated, self.matrices = map(int, numbers)
        self.activation = PLAIN_DTYPES[activation]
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
            refuse("input", f"{own}, or the module moved .to() its type", describe(input))

    def as_activation(self, input: Tensor) -> Tensor:
        self.require_activation(input)
        return input.to(self.activation)


parse_layout = functools.cache(Layout)


def layout_text(
    weights: Sequence[Sequence[Matrix]],
    dtype: torch.dtype,
    is_bank: bool,
    is_gated: bool,
    fp8_inputs: bool,
) -> str:
    """Of weights that are each the rows of some matrices, for a module of that type.

    `fp8_inputs` holds only for the weights that W4A8 takes.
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
    has_whole_steps = first.group_size % 32 == 0 or first.group_size >= k
    fp8_inputs &= format in (*FP4_FORMATS, "int4") and has_whole_steps and not act_order
    return " ".join([format, activation, *(str(int(x)) for x in (*numbers, fp8_inputs))])
