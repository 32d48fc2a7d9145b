"""Sluice in place of transformers' convolution and recurrence functions.

Each takes transformers' own function first, and leaves to it any call that the plans cannot serve.
`causal_conv1d_update` is not here: moving its state to our layout and back would add launches.
That pays only where one kernel is then a layer's whole decode step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._recurrent import causal_conv, recurrent
from ._runtime import HALVES

Function = Callable[..., Any]

_MOST_SEQUENCES = 4096
_MOST_HEADS = 1024
_MOST_TOKENS = 1 << 20


def _serves(input: Tensor, tokens: int, options: dict[str, Any]) -> bool:
    """Of a batch on the first axis, with so many tokens in each sequence."""
    return (
        input.dtype in HALVES
        and 0 < input.shape[0] <= _MOST_SEQUENCES
        and 0 < input.shape[0] * tokens <= _MOST_TOKENS
        and all(options.get(name) is None for name in ("cu_seqlens", "seq_idx", "z"))
    )


def _has_kernel(heads: int, key_dim: int, value_dim: int, most_key_dim: int) -> bool:
    return (
        heads <= _MOST_HEADS
        and key_dim % 8 == value_dim % 8 == 0
        and key_dim <= most_key_dim
        and value_dim <= (256 if key_dim <= 128 else 128)
    )


def _own_slots(batch: Tensor) -> Tensor:
    return torch.arange(batch.shape[0], dtype=torch.int32, device=batch.device)


def _new_state(initial: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    """A copy, since a cache that can roll back still needs the old one."""
    state = like.new_empty(like.shape[0], *shape, dtype=torch.float32)
    return state.zero_() if initial is None else state.copy_(initial)


def _side_by_side(*heads: Tensor) -> Tensor:
    return torch.cat([each.flatten(-2) for each in heads], -1)


def _convolve(
    own: Function,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: Any,
) -> Tensor:
    """Of [batch, channels, tokens], from zeros."""
    (batch, channels, tokens), width = hidden_states.shape, weight.shape[-1]
    if not (
        _serves(hidden_states, tokens, options)
        and channels % 8 == 0
        and 2 <= width <= 8
        and activation in (None, "silu", "swish")
        and dilation == 1
    ):
        options |= {} if dilation == 1 else {"dilation": dilation}
        return own(hidden_states, weight, bias, activation=activation, **options)
    state, slots = hidden_states.new_zeros(batch, width - 1, channels), _own_slots(hidden_states)
    return causal_conv(hidden_states.mT, state, slots, weight, bias, silu=bool(activation)).mT


def _delta_steps(
    own: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule or KDA, on [batch, tokens, heads, D]. Their states are [key, value]."""
    (_, tokens, heads, value_dim), key_dim = value.shape, key.shape[-1]
    if not (
        _serves(value, tokens, options)
        and _has_kernel(heads, key_dim, value_dim, 128)
        and query.dtype == key.dtype == value.dtype
        and use_qk_l2norm_in_kernel
    ):
        options |= {"initial_state": initial_state, "output_final_state": output_final_state}
        options |= {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return own(query, key, value, g=g, beta=beta, **options)
    # The cache takes its strides from the first state, so later ones come in our layout.
    initial = None if initial_state is None else initial_state.mT
    state = _new_state(initial, value, heads, value_dim, key_dim)
    output = recurrent(
        *(_side_by_side(query, key, value), state, _own_slots(value)),
        rule="kda" if g.dim() == 4 else "gated-delta",
        decay=g,
        beta=beta,
        activated=True,
    )
    return output.view(value.shape), state.mT if output_final_state else None


def _delta_chunks(
    own: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    own = functools.partial(own, chunk_size=chunk_size)
    settings = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _delta_steps(own, query, key, value, g, beta, *settings, **options)


def _mamba2_chunks(
    own: Function,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Of [batch, tokens, heads, P]."""
    (_, tokens, heads, value_dim), key_dim = hidden_states.shape, B.shape[-1]
    if not (
        _serves(hidden_states, tokens, options)
        and _has_kernel(heads, key_dim, value_dim, 256)
        and hidden_states.dtype == B.dtype == C.dtype
        and dt_softplus
        and dt_bias is not None
    ):
        options |= {"D": D, "dt_bias": dt_bias, "initial_states": initial_states}
        options |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "chunk_size": chunk_size}
        return own(hidden_states, dt, A, B, C, return_final_states=return_final_states, **options)
    state = _new_state(initial_states, hidden_states, heads, value_dim, key_dim)
    output = recurrent(
        *(_side_by_side(hidden_states, B, C), state, _own_slots(hidden_states)),
        rule="mamba2",
        decay=dt,
        a_log=(-A).log(),
        dt_bias=dt_bias,
        skip=D,
        min_step=max(dt_limit[0], 0.0),
        max_step=None if dt_limit[1] > torch.finfo(torch.float32).max else dt_limit[1],
    ).view(hidden_states.shape)
    return (output, state) if return_final_states else output


def _mamba2_step(
    own: Function,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Of [batch, heads, P], in place. A head's gates come expanded over its P and N."""
    options["z"] = z
    (_, heads, value_dim), key_dim = hidden_states.shape, B.shape[-1]
    if not (
        _serves(hidden_states, 1, options)
        and _has_kernel(heads, key_dim, value_dim, 256)
        and hidden_states.dtype == B.dtype == C.dtype
        and state.dtype in (torch.float32, torch.bfloat16)
        and state.is_contiguous()
        and dt_softplus
        and D is not None
        and dt_bias is not None
        and all(each.stride(-1) == 0 for each in (dt, A, A.mT, D, dt_bias))
    ):
        options |= {"dt_bias": dt_bias, "dt_softplus": dt_softplus}
        return own(state, hidden_states, dt, A, B, C, D, **options)
    return recurrent(
        *(_side_by_side(hidden_states, B, C), state, _own_slots(hidden_states)),
        rule="mamba2",
        decay=dt[..., 0],
        a_log=(-A[:, 0, 0]).log(),
        dt_bias=dt_bias[:, 0],
        skip=D[:, 0],
    ).view(hidden_states.shape)


def _delta_net_forward(
    own: Function,
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Qwen3.5's layer. A decode step is one kernel between its projections."""
    index = layer.layer_idx
    state = None if cache is None else cache.get_recurrent_state(index)
    if not (
        state is not None
        and hidden_states.shape[1] == 1
        and attention_mask is None
        and options.get("cu_seq_lens_q") is None
        and not cache.is_recording_past(index)
        and _serves(hidden_states, 1, options)
        and _has_kernel(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, 128)
        and 2 <= layer.conv_kernel_size <= 8
        and layer.activation == layer.norm.activation == "silu"
        and state.dtype == torch.float32
        and state.mT.is_contiguous()
    ):
        options |= {} if cache is None else {"cache": cache}  # It may be there by an older name.
        return own(layer, hidden_states, attention_mask=attention_mask, **options)
    # The cache keeps channels first, and one older input that nothing reads.
    kept = cache.get_conv_state(index)[..., 1 - layer.conv_kernel_size :].mT
    history = kept.contiguous()
    output = recurrent(
        *(layer.in_proj_qkv(hidden_states), state.mT, _own_slots(state)),
        rule="gated-delta",
        decay=layer.in_proj_a(hidden_states),
        beta=layer.in_proj_b(hidden_states),
        a_log=layer.A_log,
        dt_bias=layer.dt_bias,
        conv_weight=layer.conv1d.weight,
        conv_state=history,
        norm="then-silu",
        gate=layer.in_proj_z(hidden_states),
        norm_weight=layer.norm.weight,
        eps=layer.norm.variance_epsilon,
    )
    kept.copy_(history)
    cache.increase_count(index, 0)
    return layer.out_proj(output)


# By their names in transformers' modelling files.
REPLACEMENTS: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "torch_recurrent_gated_delta_rule": _delta_steps,
    "torch_chunk_gated_delta_rule": _delta_chunks,
    "recurrent_kimi_delta_attention": _delta_steps,
    "chunk_kimi_delta_attention": _delta_chunks,
    "mamba2_selective_state_update": _mamba2_step,
    "mamba2_chunk_scan": _mamba2_chunks,
}
FORWARDS: dict[str, Function] = {
    "Qwen3_5GatedDeltaNet": _delta_net_forward,
    "Qwen3_5MoeGatedDeltaNet": _delta_net_forward,
}
