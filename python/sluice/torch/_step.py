"""The small operations of a step: norms and routing."""

from typing import Any, NamedTuple

import sluice
import torch
from torch import Tensor

from ._fp8 import E4M3, scale_columns
from ._layout import FP8_FORMATS
from ._matrix import Matrix
from ._runtime import bucket, by_name, dense, describe, operator, refuse, require_axes, rows_of, run

_SCORINGS = {
    "softmax": sluice.Scoring.SoftmaxThenTopK,
    "top-k-softmax": sluice.Scoring.TopKThenSoftmax,
    "sigmoid": sluice.Scoring.Sigmoid,
}


def matrix_of(tensor: Tensor) -> Tensor:
    """Rows may be apart, as the last token's logits of each sequence are."""
    rows = rows_of(tensor)
    return rows if rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] else rows.contiguous()


def _allocate_norm(
    input: Tensor, residual: Tensor | None, *others: object
) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(0 if residual is None else input.shape)


def _normalize(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    input_weight: Tensor | None,
    sum_scale: float,
    *,
    output: Tensor | None,
    total: Tensor,
    rounded: Matrix | None = None,
) -> None:
    x = matrix_of(input)
    either_weight = input_weight if weight is None else weight
    spec = {
        "k": x.shape[1],
        "max_rows": bucket(len(x)),
        "dtype": x.dtype,
        "weight": None if either_weight is None else either_weight.dtype,
        "sandwich": input_weight is not None,
        "format": None if rounded is None else sluice.parse_weight_format(rounded.format),
    }
    run(
        sluice.RmsNormPlan,
        spec,
        x,
        input=x,
        residual=None if residual is None else matrix_of(residual),
        weight=dense(weight),
        output=None if output is None else output.view(x.shape),
        quantized_output=None if rounded is None else rounded.view(),
        sum=None if residual is None else total.view(x.shape),
        epsilon=eps,
        weight_offset=weight_offset,
        input_weight=dense(input_weight),
        sum_scale=sum_scale,
    )


@operator("rms_norm", _allocate_norm)
def _rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    input_weight: Tensor | None = None,
    sum_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    output, total = _allocate_norm(input, residual)
    settings = weight, eps, weight_offset, input_weight, sum_scale
    _normalize(input, residual, *settings, output=output, total=total)
    return output, total


def rms_norm(
    input: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * (weight + weight_offset), along the last axis."""
    require_axes("input", input, "K")
    return _rms_norm(input, None, weight, eps, weight_offset)[0]


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    input_weight: Tensor | None = None,
    sum_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The norm of input + residual, and that sum, from one kernel.

    With `input_weight` it is a sandwich norm, whose sum is
    (rms_norm(input, input_weight) + residual) * sum_scale.
    """
    require_axes("input", input, "K")
    if residual.shape != input.shape:
        refuse("residual", list(input.shape), describe(residual))
    return _rms_norm(input, residual, weight, eps, weight_offset, input_weight, sum_scale)


class Fp8Norm(NamedTuple):
    """`codes` and `scales` are the input and `input_scale` of a layer that takes FP8 rows."""

    codes: Tensor
    scales: Tensor
    output: Tensor | None
    sum: Tensor | None


def _allocate_fp8_norm(
    input: Tensor, residual: Tensor | None, format: str, with_output: bool, *others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *leading, k = input.shape
    return (
        input.new_empty(input.shape, dtype=torch.uint8),
        input.new_empty(*leading, scale_columns(format, k), dtype=torch.float32),
        input.new_empty(input.shape if with_output else 0),
        input.new_empty(0 if residual is None else input.shape),
    )


@operator("fp8_rms_norm", _allocate_fp8_norm)
def _fp8_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    format: str,
    with_output: bool,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    input_weight: Tensor | None,
    sum_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    codes, scales, output, total = _allocate_fp8_norm(input, residual, format, with_output)
    if codes.numel():
        rounded = Matrix(format, rows_of(codes).view(E4M3), rows_of(scales))
        settings = weight, eps, weight_offset, input_weight, sum_scale
        unrounded = output if with_output else None
        _normalize(input, residual, *settings, output=unrounded, total=total, rounded=rounded)
    return codes, scales, output, total


def fp8_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    format: str = "fp8",
    return_output: bool = False,
    weight_offset: float = 0.0,
    input_weight: Tensor | None = None,
    sum_scale: float = 1.0,
) -> Fp8Norm:
    """`rms_norm`, or with a `residual` `add_rms_norm`, and `quantize`, from one kernel.

    The codes are float8_e4m3fn [..., K]. The scales are [..., 1] for "fp8", and
    [..., ceil(K / 128)] for "fp8-block". `return_output` also gives the rows before that rounding,
    as a router needs them.
    """
    require_axes("input", input, "K")
    if format not in FP8_FORMATS:
        refuse("format", " or ".join(FP8_FORMATS), repr(format))
    if residual is not None and residual.shape != input.shape:
        refuse("residual", list(input.shape), describe(residual))
    settings = weight, eps, weight_offset, input_weight, sum_scale
    codes, scales, output, total = _fp8_rms_norm(input, residual, format, return_output, *settings)
    return Fp8Norm(
        codes.view(E4M3),
        scales,
        output if return_output else None,
        None if residual is None else total,
    )


class Routing(NamedTuple):
    """The arguments of `route` after its logits, in the order that operators take them."""

    selection_bias: Tensor | None = None
    top_k: int = 0
    scoring: str = "softmax"
    renormalize: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_experts: int = 0
    gates_shared: bool = False

    def check(self) -> None:
        if self.scoring not in _SCORINGS:
            refuse("scoring", f"one of {', '.join(_SCORINGS)}", repr(self.scoring))
        if self.top_k < 1:
            refuse("top_k", "1 or more", self.top_k)
        if self.shared_experts < (1 if self.gates_shared else 0):
            expected = "1 or more with gates_shared" if self.gates_shared else "0 or more"
            refuse("shared_experts", expected, self.shared_experts)

    def spec(self, logits: Tensor) -> dict[str, Any]:
        return {
            "experts": logits.shape[-1] - self.gates_shared,
            "top_k": self.top_k,
            "scoring": _SCORINGS[self.scoring],
            "renormalize": self.renormalize,
            "groups": self.groups,
            "top_groups": self.top_groups,
            "logits": logits.dtype,
            "shared_experts": self.shared_experts,
            "gates_shared": self.gates_shared,
        }


def _allocate_routes(logits: Tensor, top_k: int, shared_experts: int) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:-1], top_k + shared_experts
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _choose(
    logits: Tensor,
    selection_bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    shared_experts: int = 0,
    gates_shared: bool = False,
) -> tuple[Tensor, Tensor]:
    ids, weights = _allocate_routes(logits, top_k, shared_experts)
    settings = top_k, scoring, renormalize, groups, top_groups, scale, shared_experts, gates_shared
    run(
        sluice.RoutingPlan,
        Routing(selection_bias, *settings).spec(logits),
        logits,
        logits=matrix_of(logits),
        selection_bias=dense(selection_bias),
        ids=rows_of(ids),
        weights=rows_of(weights),
        scale=scale,
    )
    return ids, weights


_route = operator("route", by_name(_choose, _allocate_routes))(_choose)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    groups: int = 1,
    top_groups: int = 1,
    selection_bias: Tensor | None = None,
    scale: float = 1.0,
    shared_experts: int = 0,
    gates_shared: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `ids` and `weights` [..., top_k] that `Experts` takes, from logits [..., experts].

    `scoring` is "softmax" (over all experts), "top-k-softmax" (over the chosen) or "sigmoid".

    `shared_experts` more, numbered after the others, follow each token's top_k. Their weight is 1
    or, with `gates_shared`, the sigmoid of one more logit, the last. `scale` leaves it alone.
    """
    require_axes("logits", logits, "experts")
    settings = top_k, scoring, renormalize, groups, top_groups, scale, shared_experts, gates_shared
    routing = Routing(selection_bias, *settings)
    routing.check()
    return _route(logits, *routing)
