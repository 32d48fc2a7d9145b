"""A linear layer on Sluice's GEMM."""

import os
from collections.abc import Sequence
from typing import Any

import sluice
import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from ._fp8 import E4M3, codes_and_scales, given_rows, require_number
from ._gates import ACTIVATIONS, GATES
from ._layout import Layout, parse_layout
from ._matrix import Matrix, format_name
from ._packed import PackedModule, as_matrix, default_dtype
from ._quantize import dequantize, fp8_rows, quantize_weights
from ._runtime import (
    aligned,
    borrow,
    bucket,
    by_name,
    dense,
    describe,
    operator,
    plan_of,
    refuse,
    stream_of,
)
from ._weight_view import WeightView

_MOST_CALLS = 4096
_calls: dict[tuple[object, ...], "_Call"] = {}


def _allocate_output(
    input: Tensor, layout: str, output_scale: float | None, dtype: torch.dtype | None
) -> Tensor:
    shape = _output_shape(input, parse_layout(layout))
    return input.new_empty(shape, dtype=dtype if output_scale is None else torch.uint8)


def _output_shape(input: Tensor, layout: Layout) -> tuple[int, ...]:
    if input.shape[-1:] != (layout.k,):
        refuse("input", f"[..., {layout.k}]", describe(input))
    return *input.shape[:-1], layout.width


def _gate_of(layout: Layout, activation: str | None, limit: float) -> sluice.Gate | None:
    if layout.is_gated:
        activation = "swiglu" if activation is None else activation
        if activation not in GATES:
            refuse("activation", f"one of {', '.join(GATES)} for a gated layer", repr(activation))
    elif activation not in (None, "relu2"):
        expected = "relu2 or None" + " for a layer that is not gated" * (activation in GATES)
        refuse("activation", expected, repr(activation))
    return sluice.Gate(function=ACTIVATIONS[activation], limit=limit) if activation else None


class _Call:
    """All that follows from a layout, an epilogue, and an input's shape, type and device."""

    def __init__(
        self,
        input: Tensor,
        packed: Tensor,
        layout: str,
        activation: str | None,
        soft_cap: float,
        batch_invariant: bool,
        limit: float,
        output_scale: float | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.layout = known = parse_layout(layout)
        gate = _gate_of(known, activation, limit)
        if output_scale is not None and gate is None:
            refuse("output_scale", "none unless the layer is gated or ends in relu2", output_scale)
        self.output_shape = _output_shape(input, known)
        if input.device != packed.device:
            refuse("input", f"a tensor on {packed.device}", f"one on {input.device}")
        if dtype is None:
            known.require_activation(input)
        rows = input.numel() // known.k
        self.input_rows, self.output_rows = (rows, known.k), (rows, known.width)
        self.is_matrix = input.dim() == 2
        # Whether a contiguous input that starts on a 16-byte boundary is read as it is.
        self.is_direct = input.dtype == known.activation and known.k % 8 == 0 and input.dim() <= 6
        output = (dtype or input.dtype) if output_scale is None else E4M3
        spec = {
            "weight": known.spec,
            "max_rows": bucket(rows),
            "output": output,
            "gate": gate,
            "soft_cap": soft_cap,
            "batch_invariant": batch_invariant,
        }
        self.execute = plan_of(sluice.LinearPlan, spec, packed).execute


def _multiply(
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    layout: str,
    activation: str | None = None,
    soft_cap: float = 0.0,
    batch_invariant: bool = False,
    limit: float = 7.0,
    output_scale: float | None = None,
    input_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Its host time is held against nn.Linear's, so it calls PyTorch as little as it can.

    With `input_scale`, the input is e4m3 as bytes, and the output has `dtype`. With `output_scale`,
    the output is e4m3 as bytes.
    """
    key = (
        layout,
        input.shape,
        input.dtype,
        input.get_device(),
        activation,
        soft_cap,
        batch_invariant,
        limit,
        output_scale is None,
        dtype,
    )
    if (call := _calls.get(key)) is None or packed.get_device() != key[3]:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        settings = activation, soft_cap, batch_invariant, limit, output_scale, dtype
        call = _calls[key] = _Call(input, packed, layout, *settings)
    if call.layout.fp8_inputs or input_scale is not None or output_scale is not None:
        output = _allocate_output(input, layout, output_scale, dtype)
        _multiply_with_fp8(call, input, input_scale, packed, dense(bias), output, output_scale)
        return output
    output = input.new_empty(*call.output_shape)
    if call.is_direct and input.is_contiguous() and input.data_ptr() % 16 == 0:
        x, y = borrow(input), borrow(output)
        if not call.is_matrix:
            x, y = x.reshape(call.input_rows), y.reshape(call.output_rows)
    else:
        input = aligned(call.layout.as_activation(input).reshape(call.input_rows))
        x, y = borrow(input), borrow(output.view(call.output_rows))
    stream, weight = stream_of(packed), call.layout.wrap(packed)
    if bias is None:
        call.execute(stream, weight=weight, input=x, output=y)
    else:
        bias = bias.contiguous()
        call.execute(stream, weight=weight, input=x, output=y, bias=borrow(bias))
    return output


def _multiply_with_fp8(
    call: _Call,
    input: Tensor,
    input_scale: Tensor | None,
    packed: Tensor,
    bias: Tensor | None,
    output: Tensor,
    output_scale: float | None,
) -> None:
    """The calls whose GEMM reads FP8, writes it, or both."""
    layout = call.layout
    rounded: Matrix | None
    if input_scale is not None:
        rounded = given_rows(layout, input, input_scale)
    else:
        input = aligned(layout.as_activation(input).reshape(call.input_rows))
        rounded = fp8_rows(input, layout.input_format) if layout.fp8_inputs else None
    rows = output.view(call.output_rows)
    call.execute(
        stream_of(packed),
        weight=layout.wrap(packed),
        input=borrow(input) if rounded is None else None,
        quantized_input=None if rounded is None else rounded.view(),
        bias=None if bias is None else borrow(bias),
        output=borrow(rows if output_scale is None else rows.view(E4M3)),
        output_scale=output_scale,
    )


_linear = operator("linear", by_name(_multiply, _allocate_output))(_multiply)


def _needs_dispatcher(input: Tensor, bias: Tensor | None) -> bool:
    """Whether anything may want to see the operator: a tracer, a mode, a subclass or autograd."""
    return (
        is_compiling()
        or type(input) is not Tensor
        or input.requires_grad
        or (bias is not None and bias.requires_grad)
        or input.is_meta
        or input.is_neg()
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
    )


class Linear(PackedModule):
    """input @ weight.T + bias, with the weight packed in any of Sluice's formats.

    `weight` is [N, K]: a tensor, a `Matrix`, or up to 8 matrices whose rows follow each other.
    `dtype` is that of the inputs: by default a plain weight's own, or else bfloat16.
    With `batch_invariant`, a row's output has the same bits in any batch.
    If it is `gated`, the first half of the rows are gates for the second, and it has N / 2 outputs.
    """

    def __init__(
        self,
        weight: Tensor | Matrix | sluice.MatrixView | Sequence[Tensor | Matrix],
        bias: Tensor | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        gated: bool = False,
    ) -> None:
        matrices = _matrices_of(weight)
        super().__init__(dtype or default_dtype(matrices[0]), batch_invariant)
        device = matrices[0].codes.device if device is None else device
        self.in_features = matrices[0].shape[1]
        n = sum(each.shape[0] for each in matrices)
        if gated and (n % 2 or (len(matrices) == 2 and matrices[0].shape[0] != n // 2)):
            got = " and ".join(str(list(each.shape)) for each in matrices)
            refuse("weight", "as many gate rows as up rows", got)
        self.out_features = n // 2 if gated else n
        if bias is not None and bias.shape != (n,):
            refuse("bias", [n], describe(bias))
        self._pack("packed", [matrices], device, is_gated=gated)
        if bias is not None:
            bias = nn.Parameter(bias.detach().to(device, self.dtype, copy=True), False)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(
        cls,
        module: nn.Linear,
        format: str | sluice.WeightFormat | None = None,
        *,
        device: torch.device | str | None = None,
        batch_invariant: bool = False,
        gated: bool = False,
    ) -> "Linear":
        """With the module's weight rounded to `format`, or as it is. The module is not changed."""
        weight = module.weight.detach()
        (matrix,) = quantize_weights([weight], format or Matrix.plain(weight).format, device)
        dtype = default_dtype(matrix) if matrix.scales is None else weight.dtype
        layer = cls(
            matrix,
            module.bias,
            device=device,
            dtype=dtype,
            batch_invariant=batch_invariant,
            gated=gated,
        )
        return layer.train(module.training)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: sluice.Checkpoint | str | os.PathLike[str],
        layer: str,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        gated: bool = False,
    ) -> "Linear":
        """A layer such as "model.layers.0.mlp.up_proj", as it is stored, with any bias."""
        if not isinstance(checkpoint, sluice.Checkpoint):
            checkpoint = sluice.Checkpoint.open(checkpoint)
        name = f"{layer}.bias"
        bias = torch.from_dlpack(checkpoint.tensor(name)) if checkpoint.has_tensor(name) else None
        matrix = Matrix.from_view(checkpoint.matrix(layer))
        if matrix.scales is None and layer in sluice.conv1d_layers(checkpoint):
            matrix = Matrix.plain(matrix.codes.T)
        return cls(
            matrix, bias, device=device, dtype=dtype, batch_invariant=batch_invariant, gated=gated
        )

    @classmethod
    def from_codes(
        cls,
        format: str | sluice.WeightFormat,
        codes: Tensor,
        scales: Tensor,
        *,
        bias: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        gated: bool = False,
        **parts: Any,
    ) -> "Linear":
        """`parts` are the other keywords of `sluice.MatrixView`, such as `global_scale`."""
        format = sluice.parse_weight_format(format_name(format))
        view = sluice.MatrixView(format=format, codes=codes, scales=scales, **parts)
        return cls(
            view, bias, device=device, dtype=dtype, batch_invariant=batch_invariant, gated=gated
        )

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | None = None,
        soft_cap: float = 0.0,
        limit: float = 7.0,
        input_scale: Tensor | float | None = None,
        output_scale: float | None = None,
    ) -> Tensor:
        """The GEMM may end with the activation "relu2", or with soft_cap * tanh(y / soft_cap).

        A gated layer's `activation` is "swiglu" (the default), "geglu", "geglu-tanh" or
        "clamped-swiglu" (with `limit`). With `output_scale`, an activation's result is divided by
        it and returned as float8_e4m3fn. After `use_fp8_inputs_` the input may have that type, with
        an `input_scale`: one value, [..., 1], or for fp8-block [..., ceil(K / 128)].
        """
        layout, bias = self._contents["packed"].layout, self._parameters["bias"]
        dtype = None
        if input_scale is not None or input.dtype != self.dtype:
            if input_scale is not None or input.dtype == E4M3:
                (input, input_scale), dtype = codes_and_scales(input, input_scale), self.dtype
            elif torch.is_autocast_enabled(input.device.type):
                input = input.to(self.dtype)
        if output_scale is not None:
            require_number("output_scale", output_scale)
        multiply = _linear if _needs_dispatcher(input, bias) else _multiply
        options = self.batch_invariant, limit, output_scale, input_scale, dtype
        output = multiply(
            input, self._buffers["packed"], bias, layout, activation, soft_cap, *options
        )
        return output if output_scale is None else output.view(E4M3)

    @property
    def gated(self) -> bool:
        return self._contents["packed"].is_gated

    @property
    def format(self) -> str:
        return self._contents["packed"].layout.split()[0]

    @property
    def weight(self) -> Tensor:
        """The values, read-only. They are unpacked for each operator that reads them."""
        if is_compiling():
            if self.gated:
                refuse(
                    "weight", "a gated layer's to be read outside torch.compile", "a read inside"
                )
            # A graph has only the packed bytes. This is pruned if only its type or shape is read.
            identity = torch.eye(self.in_features, dtype=self.dtype, device=self.packed.device)
            return _linear(identity, self.packed, None, self._contents["packed"].layout).T
        n = 2 * self.out_features if self.gated else self.out_features
        like = torch.empty(n, self.in_features, dtype=self.dtype, device="meta")
        return WeightView(like, self.device, self.dequantize)

    def matrices(self) -> list[Matrix]:
        """The codes and scales that were packed, as new tensors on the module's device."""
        return self._unpack("packed", 0)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, [N, K], as a new tensor."""
        return torch.cat([dequantize(each, dtype or self.dtype) for each in self.matrices()])

    def overwrite_(self, weight: Tensor | Matrix | Sequence[Matrix]) -> "Linear":
        """Replaces the weight in place, so that captured graphs see it. A tensor is quantised."""
        if isinstance(weight, Tensor):
            weight = quantize_weights([weight], self.format, self.device)
        matrices = _matrices_of(weight)
        self._require_like("packed", 0, matrices, "weight")
        self._overwrite("packed", 0, matrices)
        return self

    def extra_repr(self) -> str:
        return (
            (
                f"in_features={self.in_features}, out_features={self.out_features}, "
                f"bias={self.bias is not None}, format={self.format}"
            )
            + ", gated=True" * self.gated
            + ", batch_invariant=True" * self.batch_invariant
        )

    def _prefix(self, buffer: str, index: int, part: int) -> str:
        return "" if len(self._contents[buffer].outlines[0]) == 1 else f"{part}."


def _matrices_of(
    weight: Tensor | Matrix | sluice.MatrixView | Sequence[Tensor | Matrix],
) -> list[Matrix]:
    if not isinstance(weight, Sequence):
        return [as_matrix(weight)]
    if not weight:
        refuse("weight", "one or more matrices", "none")
    return [as_matrix(each) for each in weight]
