"""The experts of a mixture-of-experts layer, on Sluice's grouped GEMMs."""

import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import sluice
import torch
from torch import Tensor

from ._fp8 import E4M3, codes_and_scales, given_rows, require_number
from ._gates import ACTIVATIONS, GATES, UNGATED
from ._layout import parse_layout
from ._matrix import Matrix
from ._packed import PackedModule, as_matrix, default_dtype
from ._quantize import fp8_rows, quantize_weights
from ._runtime import (
    HALVES,
    aligned,
    borrow,
    bucket,
    by_name,
    dense,
    describe,
    operator,
    refuse,
    rows_of,
    run,
)
from ._step import Routing, matrix_of, route

Weights: TypeAlias = Tensor | Sequence[Tensor | Matrix | sluice.MatrixView]


def _allocate_mixed(input: Tensor, dtype: torch.dtype | None) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


def _mix(
    input: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_layout: str,
    down_layout: str,
    gate: str,
    limit: float,
    shared_output: Tensor | None = None,
    shared_gate: Tensor | None = None,
    batch_invariant: bool = False,
    inner_scale: float | None = None,
    input_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    logits: Tensor | None = None,
    selection_bias: Tensor | None = None,
    top_k: int = 0,
    scoring: str = "softmax",
    renormalize: bool = False,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    shared_experts: int = 0,
    gates_shared: bool = False,
) -> Tensor:
    """With `input_scale`, the input is e4m3 as bytes, and the output has `dtype`.

    `logits` and what follows take the place of `ids` and `weights`.
    """
    first, second = parse_layout(up_layout), parse_layout(down_layout)
    if inner_scale is not None and not (second.fp8_inputs and second.input_format == "fp8"):
        expected = "none unless use_fp8_inputs_ has moved down weights of 4 bits or fp8"
        refuse("inner_scale", expected, f"{inner_scale} for {second.format}")
    rounded = None if input_scale is None else given_rows(first, input, input_scale)
    x = aligned(first.as_activation(input)) if rounded is None else None
    output = _allocate_mixed(input, first.activation)
    spec = {
        "gate_up": first.spec,
        "down": second.spec,
        "top_k": top_k + shared_experts if ids is None else ids.shape[1],
        "max_tokens": bucket(len(input)),
        "dtype": output.dtype,
        "gate": sluice.Gate(function=ACTIVATIONS[gate], limit=limit),
        "shared_expert": shared_output is not None,
        "batch_invariant": batch_invariant,
        "quantized_input": rounded is not None,
        "given_inner_scale": inner_scale is not None,
    }
    routed: dict[str, object] = {}
    if logits is not None:
        settings = top_k, scoring, renormalize, groups, top_groups, scale
        routing = Routing(selection_bias, *settings, shared_experts, gates_shared)
        spec["routing"] = sluice.RoutingSpec(**routing.spec(logits))
        routed = {"router_logits": matrix_of(logits), "routing_scale": scale}
    run(
        sluice.MoePlan,
        spec,
        up,
        input=x,
        quantized_input=None if rounded is None else rounded.view(),
        inner_scale=inner_scale,
        ids=dense(ids),
        weights=dense(weights),
        selection_bias=dense(selection_bias),
        gate_up=first.wrap(up),
        down=second.wrap(down),
        gate_up_bias=dense(up_bias),
        down_bias=dense(down_bias),
        output=output,
        shared_output=None if shared_output is None else aligned(shared_output.to(output.dtype)),
        shared_gate=None if shared_gate is None else aligned(shared_gate.to(output.dtype)),
        **routed,
    )
    return output.to(dtype or input.dtype)


_moe = operator("moe", by_name(_mix, _allocate_mixed))(_mix)


def _allocate_grouped(
    input: Tensor,
    sorted_ids: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    layout: str,
    *others: object,
) -> Tensor:
    return input.new_zeros(input.shape[0], parse_layout(layout).n)


@operator("grouped_linear", _allocate_grouped)
def _grouped_linear(
    input: Tensor,
    sorted_ids: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    layout: str,
    batch_invariant: bool = False,
) -> Tensor:
    """Each row by the matrix that its id names. Those of id -1 give zeros."""
    known, rows = parse_layout(layout), len(input)
    output = _allocate_grouped(input, sorted_ids, packed, bias, layout)
    if rows == 0:
        return output
    indices = torch.arange(known.matrices + 1, dtype=sorted_ids.dtype, device=input.device)
    offsets = torch.searchsorted(sorted_ids, indices, out_int32=True)
    heights = offsets.diff(append=offsets[-1:] + 1)
    # One more group, of one row, is skipped unless some id is out of range. Then it is the fault.
    is_bad = (sorted_ids[0] < -1) | (sorted_ids[-1] >= known.matrices)
    indices[-1] = torch.where(is_bad, known.matrices, -1)
    offsets[-1:].zero_()
    groups = sluice.RowGroups(
        indices=borrow(indices), rows=borrow(heights), offsets=borrow(offsets)
    )
    spec = {
        "bank": known.spec,
        "max_groups": known.matrices + 1,
        "max_group_rows": bucket(rows),
        "max_rows": bucket(rows),
        "output": input.dtype,
        "batch_invariant": batch_invariant,
    }
    x, bank = aligned(known.as_activation(input)), known.wrap(packed)
    rounded = fp8_rows(x, known.input_format) if known.fp8_inputs else None
    run(
        sluice.VariablePlan,
        spec,
        packed,
        groups,
        input=x if rounded is None else None,
        quantized_input=None if rounded is None else rounded.view(),
        bank=bank,
        bias=dense(bias),
        output=output,
    )
    return output


class Experts(PackedModule):
    """For each token, the sum over j of weights[j] * down[e](activation(gate[e](x), up[e](x))),
    where e = ids[j]. An id of -1 adds nothing.

    `gate` and `up` are [E, inner, hidden] and `down` is [E, hidden, inner], each as a tensor or as
    a matrix for each expert. Biases are [E, N]. `format` rounds those that are plain.

    `activation` is "swiglu", "geglu", "geglu-tanh" or "clamped-swiglu" (with `limit`), or "relu2"
    if `gate` is None. Those are fused into the GEMM. Or it is any function of (gate, up), or of up
    alone.

    With `batch_invariant`, a token's output has the same bits in any batch.
    """

    def __init__(
        self,
        gate: Weights | None,
        up: Weights,
        down: Weights,
        *,
        format: str | sluice.WeightFormat | None = None,
        activation: str | Callable[..., Tensor] = "swiglu",
        limit: float = 7.0,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> None:
        given = {"gate": gate, "up": up, "down": down}
        banks = {k: [as_matrix(x) for x in bank] for k, bank in given.items() if bank is not None}
        if not banks["up"]:
            refuse("up", "one or more experts", "none")
        first = banks["up"][0]
        super().__init__(dtype or default_dtype(first), batch_invariant)
        device = first.codes.device if device is None else device
        self.num_experts = len(banks["up"])
        self.inner_features, self.hidden_features = first.shape
        self.activation, self.limit = activation, float(limit)
        self._names = {"up": list(banks)[:-1], "down": ["down"]}
        if isinstance(activation, str) and activation not in (UNGATED if gate is None else GATES):
            named = "relu2 without a gate" if gate is None else f"one of {', '.join(GATES)}"
            refuse("activation", f"a function or {named}", repr(activation))
        for name, bank in banks.items():
            expected_shapes = [first.shape[:: -1 if name == "down" else 1]] * self.num_experts
            if (shapes := [each.shape for each in bank]) != expected_shapes:
                got = f"{len(shapes)} of {' and '.join(str(list(x)) for x in set(shapes))}"
                refuse(name, f"{self.num_experts} matrices {list(expected_shapes[0])}", got)
        biases = {"gate": gate_bias, "up": up_bias, "down": down_bias}
        if gate is None and gate_bias is not None:
            refuse("gate_bias", "none without a gate", describe(gate_bias))
        for buffer, names in self._names.items():
            shape = self.num_experts, banks[buffer][0].shape[0]
            bias = _joined_bias({name: biases[name] for name in names}, shape)
            bias = None if bias is None else bias.to(device, self.dtype)
            self.register_buffer(f"{buffer}_bias", bias, persistent=False)
            weights = [
                _rounded(matrices, format, device)
                for matrices in zip(*(banks[name] for name in names), strict=True)
            ]
            is_gated = len(names) == 2 and isinstance(activation, str)
            self._require_16_bits(weights[0][0], self.dtype)
            self._pack(buffer, weights, device, is_bank=True, is_gated=is_gated)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: sluice.Checkpoint | str | os.PathLike[str],
        experts: str,
        names: tuple[str | None, str, str] = ("gate_proj", "up_proj", "down_proj"),
        **options: Any,
    ) -> "Experts":
        """Such as "model.layers.0.mlp.experts", stored as a layer for each, with any biases.

        `names` are those of the gate, up and down layers. `options` are the constructor's.
        """
        if not isinstance(checkpoint, sluice.Checkpoint):
            checkpoint = sluice.Checkpoint.open(checkpoint)
        arguments: dict[str, Any] = {"gate": None}
        for role, name in zip(("gate", "up", "down"), names, strict=True):
            if name is None:
                continue
            bank = arguments[role] = checkpoint.bank(f"{experts}.{name}")
            biases = [f"{experts}.{index}.{name}.bias" for index in range(len(bank))]
            if any(map(checkpoint.has_tensor, biases)):
                rows = [torch.from_dlpack(checkpoint.tensor(each)) for each in biases]
                arguments[f"{role}_bias"] = torch.stack(rows)
        return cls(**arguments, **options)

    def forward(
        self,
        input: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        shared_output: Tensor | None = None,
        shared_gate: Tensor | None = None,
        input_scale: Tensor | float | None = None,
        inner_scale: float | None = None,
        **routing: Any,
    ) -> Tensor:
        """`input` is [..., hidden]. `ids` and `weights` are [..., top_k].

        In their place it takes a router's `logits`, with `top_k` and the other keywords of `route`,
        and chooses the routes itself. Any `shared_experts` are the module's last experts.

        A shared expert's output is added, times sigmoid(input @ shared_gate) if that is given.

        After `use_fp8_inputs_`, the input may be float8_e4m3fn with an `input_scale`, as a
        `Linear`'s may. With `inner_scale`, the activation writes FP8 with that one scale.
        """
        if input.shape[-1:] != (self.hidden_features,):
            refuse("input", f"[..., {self.hidden_features}]", describe(input))
        x = rows_of(input)
        routed: tuple[object, ...] = ()
        if logits is None:
            if routing:
                refuse("logits", f"a tensor beside {', '.join(routing)}", "none")
            ids, weights = _given_routes(x.shape[0], ids, weights)
        else:
            for name, given in (("ids", ids), ("weights", weights)):
                if given is not None:
                    refuse(name, "none beside logits", describe(given))
            routed = self._routing_arguments(x.shape[0], logits, Routing(**routing))
        shared = _shared_expert(input, shared_output, shared_gate)
        require_number("inner_scale", inner_scale)
        dtype = None
        if input_scale is not None or x.dtype == E4M3:
            (x, input_scale), dtype = codes_and_scales(x, input_scale), self.dtype
            if shared_gate is not None:
                refuse("shared_gate", "none beside an FP8 input", describe(shared_gate))
        elif x.dtype != self.dtype and torch.is_autocast_enabled(x.device.type):
            x = x.to(self.dtype)
        layouts = self._contents["up"].layout, self._contents["down"].layout
        if isinstance(self.activation, str):
            tensors = self.up, self.down, self.up_bias, self.down_bias
            settings = *layouts, self.activation, self.limit
            options = self.batch_invariant, inner_scale, input_scale, dtype, *routed
            return _moe(x, ids, weights, *tensors, *settings, *shared, *options).view_as(input)
        for name, scale in (("input_scale", input_scale), ("inner_scale", inner_scale)):
            if scale is not None:
                refuse(name, "none for experts whose activation is a function", "one")
        if self.batch_invariant and shared_gate is not None:
            expected = "none for batch-invariant experts whose activation is a function"
            refuse("shared_gate", expected, describe(shared_gate))
        if logits is not None:
            ids, weights = route(rows_of(logits), **routing)
        assert ids is not None and weights is not None
        sorted_ids, order = ids.flatten().sort(stable=True)
        inner = _grouped_linear(
            x[order // ids.shape[1]],
            sorted_ids,
            self.up,
            self.up_bias,
            layouts[0],
            self.batch_invariant,
        )
        inner = self.activation(*inner.chunk(len(self._names["up"]), -1))
        rows = _grouped_linear(
            inner, sorted_ids, self.down, self.down_bias, layouts[1], self.batch_invariant
        )
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
        terms = by_token * weights.float().unsqueeze(-1)
        # PyTorch's reductions choose their order by the shape.
        total = reduce(torch.add, terms.unbind(1)) if self.batch_invariant else terms.sum(1)
        return _plus_shared(total, x, *shared).to(x.dtype).view_as(input)

    def expert(self, index: int) -> dict[str, Matrix]:
        """That expert's "gate", "up" and "down", as new tensors on the module's device."""
        self._require_index(index)
        return {
            name: matrix
            for buffer, names in self._names.items()
            for name, matrix in zip(names, self._unpack(buffer, index), strict=True)
        }

    def overwrite_(self, index: int, **weights: Tensor | Matrix) -> "Experts":
        """Replaces one expert's `gate` and `up`, its `down`, or all. Captured graphs see it.

        Tensors are quantised. Biases are rows of `up_bias` (gate first) and `down_bias`.
        """
        self._require_index(index)
        groups = {k: names for k, names in self._names.items() if names[0] in weights}
        if not weights or weights.keys() != {name for names in groups.values() for name in names}:
            refuse("weights", f"{' and '.join(self._names['up'])}, down, or all", list(weights))
        replaced = {}
        for buffer, names in groups.items():
            format = parse_layout(self._contents[buffer].layout).format
            matrices = _rounded([as_matrix(weights[name]) for name in names], format, self.device)
            self._require_like(buffer, index, matrices, " and ".join(names))
            replaced[buffer] = matrices
        for buffer, matrices in replaced.items():
            self._overwrite(buffer, index, matrices)
        return self

    @property
    def format(self) -> str:
        """Or both, as in "nvfp4/bf16", if the down projection has another."""
        return "/".join(dict.fromkeys(x.layout.split()[0] for x in self._contents.values()))

    def extra_repr(self) -> str:
        named = f", activation={self.activation}" if isinstance(self.activation, str) else ""
        return (
            f"num_experts={self.num_experts}, hidden_features={self.hidden_features}, "
            f"inner_features={self.inner_features}, format={self.format}{named}"
        ) + ", batch_invariant=True" * self.batch_invariant

    def _routing_arguments(
        self, tokens: int, logits: Tensor, routing: Routing
    ) -> tuple[object, ...]:
        routing.check()
        if routing.shared_experts >= self.num_experts:
            expected = f"fewer than the module's {self.num_experts} experts"
            refuse("shared_experts", expected, routing.shared_experts)
        columns = self.num_experts - routing.shared_experts + (1 if routing.gates_shared else 0)
        if logits.shape[-1:] != (columns,) or logits.shape[:-1].numel() != tokens:
            refuse("logits", f"[..., {columns}] for {tokens} tokens", describe(logits))
        if logits.dtype not in (*HALVES, torch.float32):
            refuse("logits", "bfloat16, float16 or float32", describe(logits))
        return rows_of(logits), *routing

    def _require_index(self, index: int) -> None:
        if not 0 <= index < self.num_experts:
            refuse("index", f"0 to {self.num_experts - 1}", index)

    @staticmethod
    def _require_16_bits(matrix: Matrix, dtype: torch.dtype) -> None:
        if matrix.scales is None and dtype == torch.float32:
            refuse("dtype", "bfloat16 or float16 for experts that are not quantised", "float32")

    def _move(self, buffer: str, device: torch.device, dtype: torch.dtype) -> None:
        for contents in self._contents.values():
            self._require_16_bits(contents.outlines[0][0], dtype)
        super()._move(buffer, device, dtype)

    def _prefix(self, buffer: str, index: int, part: int) -> str:
        return f"{index}.{self._names[buffer][part]}_proj."

    def _biases(self) -> dict[str, Tensor]:
        return {
            f"{self._prefix(buffer, index, part)}bias": bias
            for buffer, names in self._names.items()
            if (stacked := getattr(self, f"{buffer}_bias")) is not None
            for index, row in enumerate(stacked)
            for part, bias in enumerate(row.chunk(len(names)))
        }


def _given_routes(tokens: int, ids: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """As [tokens, top_k]."""
    if ids is None:
        refuse("ids", "a tensor, or logits in its place", "none")
    if ids.dim() == 0 or ids.shape[:-1].numel() != tokens or ids.is_floating_point():
        refuse("ids", f"integers [..., top_k] for {tokens} tokens", describe(ids))
    if weights is None or weights.shape != ids.shape:
        refuse("weights", list(ids.shape), "none" if weights is None else describe(weights))
    return rows_of(ids), rows_of(weights)


def _shared_expert(
    input: Tensor, output: Tensor | None, gate: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """As [tokens, hidden] and [hidden]. The gate may be the weight of a layer, [1, hidden]."""
    hidden = input.shape[-1]
    if output is None:
        if gate is not None:
            refuse("shared_gate", "none without shared_output", describe(gate))
        return None, None
    if output.shape != input.shape:
        refuse("shared_output", list(input.shape), describe(output))
    if gate is not None and gate.shape not in ((hidden,), (1, hidden)):
        refuse("shared_gate", f"[{hidden}] or [1, {hidden}]", describe(gate))
    return rows_of(output), None if gate is None else gate.flatten()


def _plus_shared(total: Tensor, x: Tensor, output: Tensor | None, gate: Tensor | None) -> Tensor:
    if output is None:
        return total
    if gate is None:
        return total + output
    return total + (x.float() * gate).sum(-1, keepdim=True).sigmoid() * output


def _rounded(
    matrices: Sequence[Matrix], format: str | sluice.WeightFormat | None, device: torch.device | str
) -> Sequence[Matrix]:
    if format is None or any(each.scales is not None for each in matrices):
        return matrices
    return quantize_weights([each.codes for each in matrices], format, device)


def _joined_bias(biases: dict[str, Tensor | None], shape: tuple[int, int]) -> Tensor | None:
    given = [bias for bias in biases.values() if bias is not None]
    for name, bias in biases.items():
        if bias is not None and bias.shape != shape:
            refuse(f"{name}_bias", list(shape), describe(bias))
    if not given:
        return None
    parts = [torch.zeros_like(given[0]) if x is None else x.detach() for x in biases.values()]
    return torch.cat(parts, 1)
