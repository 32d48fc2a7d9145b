"""Attention over dense, packed and paged keys, and the write that fills a cache."""

from typing import Any

import sluice
import torch
from torch import Tensor

from ._runtime import (
    aligned,
    bucket,
    by_name,
    dense,
    dense_rows,
    describe,
    operator,
    refuse,
    require_rank,
    rows_of,
    run,
    up_to,
)

_MOST_KEYS = 1 << 27
_MOST_KEYS_IN_BATCH = 1 << 34
_OUTPUT_GATES = {"sigmoid": sluice.OutputGate.Sigmoid, "softplus": sluice.OutputGate.Softplus}


def attention_limits(tokens: int, batch: int, context: int) -> dict[str, int]:
    max_batch = 1 << (batch - 1).bit_length()
    max_context = min(bucket(context), _MOST_KEYS, _MOST_KEYS_IN_BATCH // max_batch)
    return {"max_tokens": bucket(tokens), "max_batch": max_batch, "max_context": max_context}


def allocate_attention(
    query: Tensor, key: Tensor, value: Tensor, with_lse: bool, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:2] if with_lse else (0,), dtype=torch.float32)
    return query.new_empty(*query.shape[:2], value.shape[-1], dtype=dtype), lse


def _write_settings(
    cos_sin: Tensor | None, interleaved: bool, norms_span_heads: bool, normalizes_values: bool
) -> dict[str, Any]:
    return {
        "rotary_dim": 0 if cos_sin is None else cos_sin.shape[1],
        "interleaved": interleaved,
        "norms_span_heads": norms_span_heads,
        "normalizes_values": normalizes_values,
    }


def _write_operands(
    slots: Tensor | None,
    positions: Tensor | None,
    cos_sin: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
) -> dict[str, object]:
    return {
        "slots": dense(slots),
        "positions": dense(positions),
        "cos_sin": dense(cos_sin),
        "query_norm": dense(query_norm),
        "key_norm": dense(key_norm),
        "epsilon": eps,
    }


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    page_table: Tensor | None,
    key_lengths: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int,
    soft_cap: float,
    scale: float | None,
    key_scale: float,
    value_scale: float,
    max_query_length: int | None,
    with_lse: bool,
    chunk: int = 0,
    gate: Tensor | None = None,
    gate_function: str = "sigmoid",
    draft_parents: Tensor | None = None,
    batch_invariant: bool = False,
    query_scale: float = 1.0,
    dtype: torch.dtype | None = None,
    new_key: Tensor | None = None,
    new_value: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    interleaved: bool = False,
    eps: float = 1e-6,
    norms_span_heads: bool = False,
    normalizes_values: bool = False,
) -> tuple[Tensor, Tensor]:
    """With `new_key`, it first does the work of `write_cache`, and so writes `key` and `value`."""
    output, lse = allocate_attention(query, key, value, with_lse, dtype)
    if len(query) == 0:
        return output, lse
    if query_starts is not None:  # The kernels leave rows that are in no sequence.
        output.zero_()
        lse.fill_(-torch.inf)
    if page_table is None:
        key, value = aligned(key), aligned(value)
        batch, page_size, context = 1 if key_starts is None else len(key_starts) - 1, 0, len(key)
    else:
        batch, page_size = len(page_table), key.shape[1]
        context = page_table.shape[1] * page_size
    spec = {
        "query_heads": query.shape[1],
        "kv_heads": key.shape[-2],
        "head_dim": query.shape[2],
        "value_dim": value.shape[-1],
        **attention_limits(len(query), batch, context),
        "page_size": page_size,
        "dtype": output.dtype,
        "query": query.dtype,
        "cache": key.dtype,
        "causal": causal,
        "window": window,
        "soft_cap": soft_cap,
        "chunk": chunk,
        "tree": draft_parents is not None,
        "batch_invariant": batch_invariant,
    }
    if gate is not None:
        spec |= {"gate": _OUTPUT_GATES[gate_function], "gate_per_head": gate.dim() == 2}
        gate = gate.contiguous() if gate.dim() == 2 else aligned(gate)
    appended: dict[str, object] = {}
    if new_key is not None and new_value is not None:
        settings = _write_settings(cos_sin, interleaved, norms_span_heads, normalizes_values)
        spec["append"] = sluice.Append(**settings)
        appended = {"new_key": aligned(new_key), "new_value": aligned(new_value)}
        appended |= _write_operands(slots, positions, cos_sin, query_norm, key_norm, eps)
    run(
        sluice.AttentionPlan,
        spec,
        query,
        query=aligned(query),
        key=key,
        value=value,
        output=output,
        lse=lse if with_lse else None,
        query_starts=dense(query_starts),
        key_starts=dense(key_starts),
        page_table=dense_rows(page_table),
        key_lengths=dense(key_lengths),
        sinks=dense(sinks),
        scale=scale,
        key_scale=key_scale,
        value_scale=value_scale,
        query_scale=query_scale,
        max_query_length=max_query_length,
        gate=gate,
        draft_parents=dense_rows(draft_parents),
        **appended,
    )
    return output, lse


_allocate = by_name(attend, allocate_attention)
_attention = operator("attention", _allocate)(up_to(attend, "dtype"))
_append_attention = operator("append_attention", _allocate, mutates=("key", "value"))(attend)


def _call(
    query: Tensor,
    tensors: tuple[Tensor | None, ...],
    appended: tuple[object, ...] = (),
    /,
    *,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0.0,
    scale: float | None = None,
    sinks: Tensor | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    max_query_length: int | None = None,
    return_lse: bool = False,
    chunk: int = 0,
    gate: Tensor | None = None,
    gate_function: str = "sigmoid",
    draft_parents: Tensor | None = None,
    batch_invariant: bool = False,
    query_scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Any:
    if dtype is None and query.dtype == torch.float8_e4m3fn:
        dtype = torch.bfloat16
    if gate_function not in _OUTPUT_GATES:
        refuse("gate_function", " or ".join(_OUTPUT_GATES), repr(gate_function))
    if gate is not None:
        heads = query.shape[:-1]
        if gate.shape[: len(heads)] != heads or gate.dim() > query.dim():
            refuse("gate", f"{list(heads)}, or the output's shape", describe(gate))
        gate = rows_of(gate, 2 if gate.dim() == query.dim() else 1)
    settings = causal, window, soft_cap, scale, key_scale, value_scale, max_query_length
    if draft_parents is not None:
        require_rank("draft_parents", draft_parents, "sequences", "drafts")
    options = chunk, gate, gate_function, draft_parents, batch_invariant, query_scale, dtype
    arguments = rows_of(query, 2), *tensors, sinks, *settings, return_lse, *options
    output, lse = _append_attention(*arguments, *appended) if appended else _attention(*arguments)
    output = output.view(*query.shape[:-1], output.shape[-1])
    return (output, lse.view(query.shape[:-1])) if return_lse else output


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """softmax(scale * query @ key.T) @ value, for [..., tokens, heads, D], with any GQA.

    Values, and so the output, may have another D than keys.
    Options: `causal` (True: the last query lines up with the last key), `window`, `chunk`,
    `soft_cap`, `scale`, `sinks`, `key_scale` and `value_scale` for FP8 keys, and `return_lse`.
    A `gate` has a value for each output or for each head, whose `gate_function` ("sigmoid" or
    "softplus") multiplies the output. `draft_parents`, as in `rejection_sample`, makes a tree of
    each sequence's queries. With `batch_invariant`, a query's bits are the same in any call.
    Beside FP8 keys the query may be FP8 too, with a `query_scale`. The output's `dtype` is then
    bfloat16 or, if asked, float16.
    """
    if query.dim() < 3:
        refuse("query", "[..., tokens, heads, D]", describe(query))
    if key.dim() != query.dim() or key.shape[:-3] != query.shape[:-3]:
        refuse("key", f"[..., keys, heads, D] to match {describe(query)}", describe(key))
    if value.shape[:-1] != key.shape[:-1]:
        refuse("value", f"all but the last axis of {describe(key)}", describe(value))
    batch, keys = query.shape[:-3].numel(), key.shape[-3]
    if options.get("causal", True) and keys < query.shape[-3]:
        refuse("key", f"as many keys as the causal query's {query.shape[-3]}", describe(key))
    starts = None
    if batch != 1:
        starts = torch.arange(batch + 1, dtype=torch.int32, device=key.device) * keys
    return _call(query, (rows_of(key, 2), rows_of(value, 2), None, starts, None, None), **options)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor | None = None,
    **options: Any,
) -> Any:
    """For sequences laid end to end in [tokens, heads, D], as FlashAttention's varlen functions.

    The starts are [sequences + 1]. Without `key_starts`, keys start where queries do. It takes the
    options of `attention`, and `max_query_length`.
    """
    require_rank("query", query, "tokens", "heads", "D")
    require_rank("key", key, "keys", "heads", "D")
    require_rank("value", value, "keys", "heads", "D")
    require_rank("query_starts", query_starts, "sequences + 1")
    if key_starts is None and key.shape[0] != query.shape[0]:
        refuse("key_starts", f"a tensor, as {describe(key)} has other rows than the query", "none")
    key_starts = query_starts if key_starts is None else key_starts
    require_rank("key_starts", key_starts, "sequences + 1")
    return _call(query, (key, value, query_starts, key_starts, None, None), **options)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    query_starts: Tensor | None = None,
    **options: Any,
) -> Any:
    """Over caches [pages, page size, heads, D], with a `page_table` [sequences, most pages].

    `query` is [..., heads, D]. The sequences have equal shares of its tokens, or those that
    `query_starts` gives. It takes the options of `attention`, and `max_query_length`.
    """
    _require_paged(query, key_cache, value_cache, page_table)
    tensors = key_cache, value_cache, query_starts, None, page_table, key_lengths
    return _call(query, tensors, **options)


def append_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    query_starts: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
    norms_span_heads: bool = False,
    normalizes_values: bool = False,
    **options: Any,
) -> Any:
    """`write_cache`, then `paged_attention` with the query that it gives, and the options of both.

    `key_lengths` count the new tokens. It writes the caches, and leaves `query` as it is. Hopper
    decodes in one launch if `page_table` is narrow enough, or the `window` short enough.
    """
    _require_paged(query, key_cache, value_cache, page_table)
    tokens = query.shape[:-2].numel()
    for name, tensor, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if tensor.shape[-2:] != cache.shape[2:] or tensor.shape[:-2].numel() != tokens:
            expected = f"[..., {cache.shape[2]}, {cache.shape[3]}] for {tokens} tokens"
            refuse(name, expected, describe(tensor))
        if tensor.dtype != query.dtype:
            refuse(name, f"the type of the query, {describe(query)}", describe(tensor))
    if cos_sin is not None:
        require_rank("cos_sin", cos_sin, "positions", "rotary_dim")
    tensors = key_cache, value_cache, query_starts, None, page_table, key_lengths
    new = rows_of(key, 2), rows_of(value, 2), slots.flatten()
    rope = None if positions is None else positions.flatten(), cos_sin
    settings = interleaved, eps, norms_span_heads, normalizes_values
    return _call(query, tensors, (*new, *rope, query_norm, key_norm, *settings), **options)


def _require_paged(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, page_table: Tensor
) -> None:
    if query.dim() < 3:
        refuse("query", "[..., tokens, heads, D]", describe(query))
    require_rank("key_cache", key_cache, "pages", "page size", "heads", "D")
    require_rank("value_cache", value_cache, "pages", "page size", "heads", "D")
    require_rank("page_table", page_table, "sequences", "most pages")


def _allocate_query(key: Tensor, value: Tensor, query: Tensor | None, *others: object) -> Tensor:
    return key.new_empty(0) if query is None else query.new_empty(query.shape)


@operator("write_cache", _allocate_query, mutates=("key_cache", "value_cache"))
def _write_cache(
    key: Tensor,
    value: Tensor,
    query: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    interleaved: bool,
    eps: float,
    key_scale: float | None,
    value_scale: float | None,
    norms_span_heads: bool = False,
    normalizes_values: bool = False,
) -> Tensor:
    output = _allocate_query(key, value, query)
    spec = {
        "query_heads": 0 if query is None else query.shape[1],
        "kv_heads": key.shape[1],
        "head_dim": key.shape[2],
        "value_dim": value.shape[2],
        "dtype": key.dtype,
        "cache": key_cache.dtype,
        **_write_settings(cos_sin, interleaved, norms_span_heads, normalizes_values),
    }
    run(
        sluice.CacheWritePlan,
        spec,
        key_cache,
        key=aligned(key),
        value=aligned(value),
        query=None if query is None else aligned(query),
        query_output=None if query is None else output,
        key_cache=key_cache,
        value_cache=value_cache,
        key_scale=key_scale,
        value_scale=value_scale,
        **_write_operands(slots, positions, cos_sin, query_norm, key_norm, eps),
    )
    return output


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    query: Tensor | None = None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
    key_scale: float | None = None,
    value_scale: float | None = None,
    norms_span_heads: bool = False,
    normalizes_values: bool = False,
) -> Tensor | None:
    """Stores [..., heads, D] at `slots` [...], after any QK norm and RoPE. Returns the new query.

    A slot is page * page size + place, or -1. A row of `cos_sin` [positions, rotary_dim] has its
    cosines, then its sines. The norms' weights are [D] or, with `norms_span_heads`, [heads * D].
    `normalizes_values` gives each head of values a norm with no weight.
    """
    for name, tensor in (("key", key), ("value", value), ("query", query)):
        if tensor is not None and tensor.dim() < 2:
            refuse(name, "[..., heads, D]", describe(tensor))
    if cos_sin is not None:
        require_rank("cos_sin", cos_sin, "positions", "rotary_dim")
    output = _write_cache(
        rows_of(key, 2),
        rows_of(value, 2),
        None if query is None else rows_of(query, 2),
        key_cache,
        value_cache,
        slots.flatten(),
        None if positions is None else positions.flatten(),
        cos_sin,
        query_norm,
        key_norm,
        interleaved,
        eps,
        key_scale,
        value_scale,
        norms_span_heads,
        normalizes_values,
    )
    return None if query is None else output.view(query.shape)
