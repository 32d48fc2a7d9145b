"""Layers that keep a state for each sequence in a pool of slots: recurrences and convolutions."""

from typing import Any

import sluice
import torch
from torch import Tensor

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

_RULES = {
    "gated-delta": sluice.Recurrence.GatedDelta,
    "kda": sluice.Recurrence.Kda,
    "mamba2": sluice.Recurrence.Mamba2,
}
_NORMS = {
    None: sluice.GatedNorm.Off,
    "then-silu": sluice.GatedNorm.ThenSilu,
    "then-sigmoid": sluice.GatedNorm.ThenSigmoid,
    "after-silu": sluice.GatedNorm.AfterSilu,
}


class _NoBackward(torch.autograd.Function):
    """An operator that mutates cannot register a backward pass, so this stands in for one."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.forms = [(list(each.shape), each.dtype) for each in sources]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.ops.sluice.no_backward(gradient, *form) for form in ctx.forms)


def _call(op: Any, *arguments: object) -> Tensor:
    sources = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return op(*arguments)
    with torch.no_grad():
        output = op(*arguments)
    return _NoBackward.apply(output, *sources)


def _planned_tokens(tokens: int) -> int:
    """The workspace grows with this, so the steps are finer than powers of two."""
    step = max(8, 1 << max((tokens - 1).bit_length() - 3, 0))
    return -(-tokens // step) * step


def _aligned(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else aligned(tensor)


def _token_rows(name: str, tensor: Tensor | None, input: Tensor) -> Tensor | None:
    """One row for each of the input's, whether or not its heads are an axis."""
    if tensor is None:
        return None
    leading = input.shape[:-1]
    if tensor.dim() < input.dim() or tensor.shape[: len(leading)] != leading:
        refuse(name, f"a row for each row of {describe(input)}", describe(tensor))
    return rows_of(tensor.flatten(len(leading)))


def _batch(
    slots: Tensor, initial: Tensor | None, snapshots: Tensor | None, starts: Tensor | None
) -> tuple[Tensor | None, ...]:
    require_rank("slots", slots, "sequences")
    return slots, initial, None if snapshots is None else snapshots.flatten(), starts


def _allocate_recurrent(input: Tensor, state: Tensor, *others: object) -> Tensor:
    return input.new_empty(input.shape[0], state.shape[1] * state.shape[2])


@operator("recurrent", _allocate_recurrent, mutates=("state", "conv_state"))
def _recurrent(
    input: Tensor,
    state: Tensor,
    conv_state: Tensor | None,
    decay: Tensor,
    beta: Tensor | None,
    gate: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    norm_weight: Tensor | None,
    slots: Tensor,
    initial_slots: Tensor | None,
    snapshot_slots: Tensor | None,
    query_starts: Tensor | None,
    rule: str,
    norm: str | None,
    activated: bool,
    scale: float | None,
    beta_scale: float,
    decay_bound: float | None,
    min_step: float,
    max_step: float | None,
    eps: float,
    max_query_length: int | None,
) -> Tensor:
    output = _allocate_recurrent(input, state)
    if len(input) == 0:
        return output
    if query_starts is not None:  # The kernels leave rows that are in no sequence.
        output.zero_()
    _, heads, value_dim, key_dim = state.shape
    spec = {
        "rule": _RULES[rule],
        "heads": heads,
        "key_heads": (input.shape[1] - heads * value_dim) // (2 * key_dim),
        "key_dim": key_dim,
        "value_dim": value_dim,
        "max_tokens": _planned_tokens(len(input)),
        "max_batch": 1 << (len(slots) - 1).bit_length(),
        "conv_width": 0 if conv_weight is None else conv_weight.shape[1],
        "norm": _NORMS[norm],
        "activated": activated,
        "dtype": input.dtype,
        "state": state.dtype,
    }
    run(
        sluice.RecurrentPlan,
        spec,
        input,
        input=aligned(input),
        decay=dense_rows(decay),
        beta=dense_rows(beta),
        a_log=dense(a_log),
        dt_bias=dense(dt_bias),
        skip=dense(skip),
        conv_weight=dense_rows(conv_weight),
        conv_bias=dense(conv_bias),
        gate=_aligned(gate),
        norm_weight=dense(norm_weight),
        state=state,
        conv_state=conv_state,
        output=output,
        slots=dense(slots),
        initial_slots=dense(initial_slots),
        snapshot_slots=dense(snapshot_slots),
        query_starts=dense(query_starts),
        scale=scale,
        beta_scale=beta_scale,
        decay_bound=decay_bound,
        min_step=min_step,
        max_step=max_step,
        epsilon=eps,
        max_query_length=max_query_length,
    )
    return output


def _taps(name: str, weight: Tensor) -> Tensor:
    """nn.Conv1d's weight has an axis of 1 in the middle."""
    taps = weight.squeeze(1) if weight.dim() == 3 else weight
    require_rank(name, taps, "channels", "width")
    return taps


def recurrent(
    input: Tensor,
    state: Tensor,
    slots: Tensor,
    *,
    rule: str,
    decay: Tensor,
    beta: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    activated: bool = False,
    skip: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_state: Tensor | None = None,
    norm: str | None = None,
    gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    query_starts: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    max_query_length: int | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    decay_bound: float | None = None,
    min_step: float = 0.0,
    max_step: float | None = None,
) -> Tensor:
    """A "gated-delta", "kda" or "mamba2" layer between its projections. Returns [..., heads * V].

    `input` [..., channels] is the heads of q, k and v side by side, or of Mamba2's x, B and C.
    `state` [pool, heads, V, K] is updated at `slots` [sequences], where -1 is padding. A sequence
    continues from its slot, or from that in `initial_slots`, where -1 is zeros. The sequences have
    equal shares of the tokens, or those that `query_starts` gives. `snapshot_slots` [...] keeps the
    state after any token in another slot.

    `decay` and `beta` are the projections a and b, or Mamba2's dt alone, and need `a_log` and
    `dt_bias`. If `activated`, they are the log decay and the step themselves. `skip` is Mamba2's D.
    `conv_weight` [channels, width] and `conv_state` [pool, width - 1, channels] add a causal
    convolution and a SiLU before. `norm` adds a gated RMS norm after, with `gate` and
    `norm_weight`: "then-silu" or "then-sigmoid" over each head, or "after-silu" over each group.
    The other options are those of `sluice.RecurrentPlan.execute`.
    """
    if rule not in _RULES:
        refuse("rule", f"one of {', '.join(_RULES)}", repr(rule))
    if norm not in _NORMS:
        refuse("norm", f"one of {', '.join(map(str, _NORMS))}", repr(norm))
    require_axes("input", input, "channels")
    require_rank("state", state, "pool", "heads", "value_dim", "key_dim")
    width, pair = state.shape[1] * state.shape[2], 2 * state.shape[3]
    if pair == 0 or input.shape[-1] <= width or (input.shape[-1] - width) % pair:
        expected = f"{width} values and {pair} for each key head, to match {describe(state)}"
        refuse("input", expected, describe(input))
    output = _call(
        _recurrent,
        *(rows_of(input), state, conv_state),
        _token_rows("decay", decay, input),
        _token_rows("beta", beta, input),
        _token_rows("gate", gate, input),
        *(a_log, dt_bias, skip),
        None if conv_weight is None else _taps("conv_weight", conv_weight),
        *(conv_bias, norm_weight),
        *_batch(slots, initial_slots, snapshot_slots, query_starts),
        *(rule, norm, activated, scale, beta_scale, decay_bound, min_step, max_step, eps),
        max_query_length,
    )
    return output.view(*input.shape[:-1], width)


def _allocate_like_input(input: Tensor, *others: object) -> Tensor:
    return input.new_empty(input.shape)


@operator("causal_conv", _allocate_like_input, mutates=("state",))
def _causal_conv(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_gate: Tensor | None,
    output_gate: Tensor | None,
    slots: Tensor,
    initial_slots: Tensor | None,
    snapshot_slots: Tensor | None,
    query_starts: Tensor | None,
    silu: bool,
) -> Tensor:
    output = _allocate_like_input(input)
    if len(input) == 0:
        return output
    if query_starts is not None:
        output.zero_()
    run(
        sluice.CausalConvPlan,
        {"channels": input.shape[1], "width": weight.shape[1], "silu": silu, "dtype": input.dtype},
        input,
        input=aligned(input),
        input_gate=_aligned(input_gate),
        output_gate=_aligned(output_gate),
        weight=dense_rows(weight),
        bias=dense(bias),
        state=state,
        output=output,
        slots=dense(slots),
        initial_slots=dense(initial_slots),
        snapshot_slots=dense(snapshot_slots),
        query_starts=dense(query_starts),
    )
    return output


def causal_conv(
    input: Tensor,
    state: Tensor,
    slots: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    query_starts: Tensor | None = None,
    initial_slots: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
) -> Tensor:
    """output_gate * conv(input_gate * input), along the tokens of each channel of [..., channels].

    `weight` is [channels, width], with the newest input's last. `state` [pool, width - 1, channels]
    holds each sequence's last inputs, oldest first. Slots and starts are as in `recurrent`.
    """
    require_axes("input", input, "channels")
    output = _call(
        _causal_conv,
        *(rows_of(input), state, _taps("weight", weight), bias),
        _token_rows("input_gate", input_gate, input),
        _token_rows("output_gate", output_gate, input),
        *_batch(slots, initial_slots, snapshot_slots, query_starts),
        silu,
    )
    return output.view(input.shape)
