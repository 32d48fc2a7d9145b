"""Grouped-query attention over lists of slots."""

from typing import Any

import sluice
from torch import Tensor

from ._attention import allocate_attention
from ._runtime import (
    aligned,
    bucket,
    by_name,
    dense,
    dense_rows,
    operator,
    require_axes,
    require_rank,
    run,
)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    list_lengths: Tensor | None,
    sinks: Tensor | None,
    soft_cap: float,
    scale: float | None,
    key_scale: float,
    value_scale: float,
    with_lse: bool,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    output, lse = allocate_attention(query, key, value, with_lse)
    if key.dim() == 3:
        key, value = aligned(key), aligned(value)
    spec = {
        "query_heads": query.shape[1],
        "kv_heads": key.shape[-2],
        "head_dim": query.shape[2],
        "value_dim": value.shape[-1],
        "max_tokens": bucket(len(query)),
        "max_context": bucket(slots.shape[1]),
        "dtype": query.dtype,
        "cache": key.dtype,
        "soft_cap": soft_cap,
        "batch_invariant": batch_invariant,
    }
    run(
        sluice.SparseAttentionPlan,
        spec,
        query,
        query=aligned(query),
        key=key,
        value=value,
        output=output,
        lse=lse if with_lse else None,
        slots=dense_rows(slots),
        list_lengths=dense(list_lengths),
        sinks=dense(sinks),
        scale=scale,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    return output, lse


_attention = operator("sparse_attention", by_name(_attend, allocate_attention))(_attend)


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    *,
    list_lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
    scale: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Each token of [tokens, heads, D] sees only its row of `slots`, where -1 is padding.

    Keys and values are [keys, heads, D], or caches [pages, page size, heads, D].
    """
    require_rank("query", query, "tokens", "heads", "D")
    require_axes("key", key, "keys", "heads", "D")
    require_axes("value", value, "keys", "heads", "D")
    require_rank("slots", slots, "tokens", "listed")
    settings = soft_cap, scale, key_scale, value_scale, return_lse, batch_invariant
    results = _attention(query, key, value, slots, list_lengths, sinks, *settings)
    return results if return_lse else results[0]
