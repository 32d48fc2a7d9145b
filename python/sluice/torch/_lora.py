"""LoRA with an adapter for each token, and the gate functions on their own."""

from collections.abc import Sequence

import sluice
from torch import Tensor

from ._gates import ACTIVATIONS
from ._runtime import (
    aligned,
    dense,
    dense_rows,
    describe,
    operator,
    refuse,
    require_axes,
    require_rank,
    rows_of,
    run,
)


def _require_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        refuse("activation", f"one of {', '.join(ACTIVATIONS)}", activation)


def _allocate_gated(input: Tensor, activation: str | None, *others: object) -> Tensor:
    rows, width = input.shape
    return input.new_empty(rows, width if activation in (None, "relu2") else width // 2)


@operator("gate", _allocate_gated)
def _gate(input: Tensor, activation: str, limit: float, interleaved: bool) -> Tensor:
    output = _allocate_gated(input, activation)
    spec = {
        "width": output.shape[1],
        "gate": sluice.Gate(function=ACTIVATIONS[activation], limit=limit),
        "interleaved": interleaved,
        "dtype": input.dtype,
    }
    run(sluice.GatePlan, spec, input, input=dense_rows(input), output=output)
    return output


def gate(
    input: Tensor, activation: str = "swiglu", *, limit: float = 7.0, interleaved: bool = False
) -> Tensor:
    """A gated activation of [..., N], whose gates are its first half or its even columns.

    `activation` is "swiglu", "geglu", "geglu-tanh" or "clamped-swiglu" (with `limit`), which give
    [..., N / 2], or "relu2", which keeps the width.
    """
    require_axes("input", input, "N")
    _require_activation(activation)
    output = _gate(rows_of(input), activation, float(limit), interleaved)
    return output.view(*input.shape[:-1], output.shape[1])


def _allocate_shrunk(input: Tensor, a: Tensor, *others: object) -> Tensor:
    # The plan writes nothing past a token's rank.
    return input.new_zeros(input.shape[0], *a.shape[1:3])


@operator("lora_shrink", _allocate_shrunk)
def _lora_shrink(
    input: Tensor,
    a: Tensor,
    scales: Tensor,
    adapters: Tensor,
    ranks: Tensor | None,
    batch_invariant: bool,
) -> Tensor:
    output = _allocate_shrunk(input, a)
    spec = {
        "k": a.shape[3],
        "rank": a.shape[2],
        "parts": a.shape[1],
        "dtype": input.dtype,
        "batch_invariant": batch_invariant,
    }
    pool = {"a": aligned(a), "scales": dense(scales), "ranks": dense(ranks)}
    tokens = {"input": aligned(input), "adapters": dense(adapters), "output": output}
    run(sluice.LoraShrinkPlan, spec, input, **pool, **tokens)
    return output


def lora_shrink(
    input: Tensor,
    a: Tensor,
    scales: Tensor,
    adapters: Tensor,
    *,
    ranks: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """scales[s] * input[t] @ a[s, part].T as [tokens, parts, rank], where s = adapters[t].

    `scales` is float32. `ranks` has each slot's own rank. The result is 0 past it, and
    for a token whose adapter is -1. With `batch_invariant`, a token's bits depend on no other.
    """
    require_rank("input", input, "tokens", "K")
    require_rank("a", a, "slots", "parts", "rank", "K")
    return _lora_shrink(input, a, scales, adapters, ranks, batch_invariant)


@operator("lora_expand", _allocate_gated)
def _lora_expand(
    base: Tensor,
    activation: str | None,
    limit: float,
    interleaved: bool,
    input: Tensor,
    b: Tensor,
    adapters: Tensor,
    ranks: Tensor | None,
    widths: Sequence[int],
) -> Tensor:
    output = _allocate_gated(base, activation)
    spec = {
        "widths": tuple(widths),
        "rank": b.shape[2],
        "gate": sluice.Gate(function=ACTIVATIONS[activation], limit=limit) if activation else None,
        "interleaved": interleaved,
        "dtype": base.dtype,
    }
    pool = {"b": aligned(b), "ranks": dense(ranks)}
    tokens = {"input": aligned(input), "adapters": dense(adapters), "base": aligned(base)}
    run(sluice.LoraExpandPlan, spec, base, **pool, **tokens, output=output)
    return output


def lora_expand(
    input: Tensor,
    b: Tensor,
    adapters: Tensor,
    base: Tensor,
    *,
    widths: Sequence[int] | None = None,
    ranks: Tensor | None = None,
    activation: str | None = None,
    limit: float = 7.0,
    interleaved: bool = False,
) -> Tensor:
    """base[t] + input[t, part] @ b[s].T, where s = adapters[t], and then any `gate`.

    `input` is from `lora_shrink`. `widths` has each part's columns, which more than one part needs
    unless they are the two halves of an `activation`.
    """
    require_rank("input", input, "tokens", "parts", "rank")
    require_rank("b", b, "slots", "N", "rank")
    require_rank("base", base, "tokens", "N")
    if activation is not None:
        _require_activation(activation)
    if widths is None:
        parts = input.shape[1]
        if parts != 1 and (parts != 2 or interleaved or activation in (None, "relu2")):
            refuse("widths", f"one for each part of {describe(input)}", None)
        widths = [b.shape[1] // parts] * parts
    settings = activation, float(limit), interleaved
    return _lora_expand(base, *settings, input, b, adapters, ranks, list(widths))
