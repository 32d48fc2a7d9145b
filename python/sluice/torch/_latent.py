"""MLA in its absorbed form, and the write and the gather of its cache."""

from typing import Any

import sluice
import torch
from torch import Tensor

from ._attention import attention_limits
from ._head_linear import matrix_of_heads
from ._matrix import Matrix, operator_arguments
from ._runtime import aligned, dense, dense_rows, describe, operator, refuse, require_rank, run

_CACHE_AXES = "pages", "page size", "width"
_MOST_PAIRS = 1 << 35  # Of a query and a key.


def _require_latent(operand: str, tensor: Tensor, latent_dim: int) -> None:
    if not 0 < latent_dim <= tensor.shape[-1]:
        refuse(operand, f"a last axis of latent_dim, {latent_dim}, or more", describe(tensor))


def _allocate(
    query: Tensor, latent_dim: int, with_lse: bool, *others: object
) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:2] if with_lse else (0,), dtype=torch.float32)
    return query.new_empty(*query.shape[:2], latent_dim), lse


@operator("latent_attention", _allocate)
def _attention(
    query: Tensor,
    latent_dim: int,
    with_lse: bool,
    cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor | None,
    query_starts: Tensor | None,
    slots: Tensor | None,
    list_lengths: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    cache_scale: float,
    causal: bool,
    max_query_length: int | None,
    draft_parents: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    output, lse = _allocate(query, latent_dim, with_lse)
    if len(query) == 0:
        return output, lse
    if query_starts is not None:  # The kernels leave rows that are in no sequence.
        output.zero_()
        lse.fill_(-torch.inf)
    batch, context = 1, 0 if slots is None else slots.shape[1]
    if page_table is not None:
        batch, context = len(page_table), page_table.shape[1] * cache.shape[1]
    limits = attention_limits(len(query), batch, context)
    limits["max_context"] = min(limits["max_context"], _MOST_PAIRS // limits["max_tokens"])
    spec = {
        "heads": query.shape[1],
        "latent_dim": latent_dim,
        "rotary_dim": query.shape[2] - latent_dim,
        **limits,
        "page_size": cache.shape[1],
        "dtype": query.dtype,
        "cache": cache.dtype,
        "causal": causal,
        "sparse": slots is not None,
        "tree": draft_parents is not None,
        "batch_invariant": batch_invariant,
    }
    run(
        sluice.LatentAttentionPlan,
        spec,
        query,
        query=aligned(query),
        cache=cache,
        output=output,
        lse=lse if with_lse else None,
        page_table=dense_rows(page_table),
        key_lengths=dense(key_lengths),
        query_starts=dense(query_starts),
        slots=dense_rows(slots),
        list_lengths=dense(list_lengths),
        sinks=dense(sinks),
        scale=scale,
        cache_scale=cache_scale,
        max_query_length=max_query_length,
        draft_parents=dense_rows(draft_parents),
    )
    return output, lse


def _call(query: Tensor, latent_dim: int, return_lse: bool, cache: Tensor, *others: object) -> Any:
    require_rank("query", query, "tokens", "heads", "latent_dim + rotary_dim")
    require_rank("cache", cache, *_CACHE_AXES)
    _require_latent("query", query, latent_dim)
    results = _attention(query, latent_dim, return_lse, cache, *others)
    return results if return_lse else results[0]


def latent_attention(
    query: Tensor,
    cache: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    query_starts: Tensor | None = None,
    *,
    scale: float,
    latent_dim: int = 512,
    causal: bool = True,
    sinks: Tensor | None = None,
    cache_scale: float = 1.0,
    max_query_length: int | None = None,
    return_lse: bool = False,
    draft_parents: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Absorbed queries [tokens, heads, latent_dim + rotary_dim] to [tokens, heads, latent_dim].

    `cache` is [pages, page size, width], of the query's type, of FP8, or of uint8 for DeepSeek
    V3.2's 656 bytes. Sequences, trees and `batch_invariant` are as in `paged_attention`.
    """
    require_rank("page_table", page_table, "sequences", "most pages")
    if draft_parents is not None:
        require_rank("draft_parents", draft_parents, "sequences", "drafts")
    tensors = page_table, key_lengths, query_starts, None, None, sinks
    settings = scale, cache_scale, causal, max_query_length, draft_parents, batch_invariant
    return _call(query, latent_dim, return_lse, cache, *tensors, *settings)


def sparse_latent_attention(
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    latent_dim: int = 512,
    list_lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    cache_scale: float = 1.0,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """As `latent_attention`, but each token sees only its row of `slots`, where -1 is padding."""
    require_rank("slots", slots, "tokens", "listed")
    tensors = None, None, None, slots, list_lengths, sinks
    settings = scale, cache_scale, True, None, None, batch_invariant
    return _call(query, latent_dim, return_lse, cache, *tensors, *settings)


def _allocate_query(latent: Tensor, query: Tensor | None, width: int, *others: object) -> Tensor:
    return latent.new_empty(0) if query is None else query.new_empty(*query.shape[:2], width)


@operator("write_latents", _allocate_query, mutates=("cache",))
def _write(
    latent: Tensor,
    query: Tensor | None,
    width: int,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor | None,
    norm: Tensor | None,
    latent_dim: int,
    interleaved: bool,
    eps: float,
    cache_scale: float | None,
    codes: Tensor | None = None,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
    zeros: Tensor | None = None,
    group_index: Tensor | None = None,
    format: str = "",
    divides: bool = False,
    group_size: int = 0,
) -> Tensor:
    output = _allocate_query(latent, query, width)
    rotary_dim = latent.shape[1] - latent_dim
    spec = {
        "heads": 0 if query is None else query.shape[1],
        "latent_dim": latent_dim,
        "rotary_dim": rotary_dim,
        "dtype": latent.dtype,
        "cache": cache.dtype,
        "rotates": cos_sin is not None,
        "interleaved": interleaved,
    }
    weight = None
    if query is not None and codes is not None:
        parts = codes, scales, global_scale, divides, zeros, group_index, group_size
        matrix = Matrix(format, *parts).to(codes.device)
        weight = matrix.view()
        spec["plain_dim"] = query.shape[2] - rotary_dim
        spec["format"] = weight.format
        spec["head_rows"] = len(codes) // query.shape[1]
    run(
        sluice.LatentWritePlan,
        spec,
        cache,
        latent=aligned(latent),
        query=None if query is None else aligned(query),
        query_output=None if query is None else output,
        cache=cache,
        slots=dense(slots),
        positions=dense(positions),
        cos_sin=dense(cos_sin),
        norm=dense(norm),
        epsilon=eps,
        cache_scale=cache_scale,
        weight=weight,
    )
    return output


def write_latents(
    latent: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    latent_dim: int = 512,
    query: Tensor | None = None,
    weight: Tensor | Matrix | None = None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = True,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    cache_scale: float | None = None,
) -> Tensor | None:
    """Stores [tokens, latent_dim + rotary_dim] at `slots`, after any RMS norm and RoPE.

    It returns `query` [tokens, heads, rotary_dim] rotated. With kv_b_proj as `weight`, it takes
    whole queries, rotary part last, and returns them absorbed too, as `latent_attention` takes
    them. The rest is as in `write_cache`.
    """
    require_rank("latent", latent, "tokens", "latent_dim + rotary_dim")
    _require_latent("latent", latent, latent_dim)
    width = rotary_dim = latent.shape[1] - latent_dim
    matrix: tuple[object, ...] = ()
    if query is not None:
        require_rank("query", query, "tokens", "heads", "D")
    if weight is not None:
        if query is None or query.shape[2] <= rotary_dim:
            got = "none" if query is None else describe(query)
            refuse("query", f"whole heads with a weight, of over rotary_dim, {rotary_dim}", got)
        width, matrix = latent.shape[1], operator_arguments(matrix_of_heads(weight, query))
    tensors = cache, slots, positions, cos_sin, norm
    settings = latent_dim, interleaved, eps, cache_scale
    output = _write(latent, query, width, *tensors, *settings, *matrix)
    return None if query is None else output


def _allocate_rows(
    cache: Tensor, keys: int, latent_dim: int, rotary_dim: int, dtype: torch.dtype, *others: object
) -> Tensor:
    return cache.new_zeros(keys, latent_dim + rotary_dim, dtype=dtype)


@operator("gather_latents", _allocate_rows)
def _gather(
    cache: Tensor,
    keys: int,
    latent_dim: int,
    rotary_dim: int,
    dtype: torch.dtype,
    page_table: Tensor,
    key_starts: Tensor,
    first_keys: Tensor | None,
    cache_scale: float,
) -> Tensor:
    rows = _allocate_rows(cache, keys, latent_dim, rotary_dim, dtype)
    spec = {
        "latent_dim": latent_dim,
        "rotary_dim": rotary_dim,
        "page_size": cache.shape[1],
        "dtype": dtype,
        "cache": cache.dtype,
    }
    run(
        sluice.LatentGatherPlan,
        spec,
        cache,
        cache=cache,
        page_table=dense_rows(page_table),
        key_starts=dense(key_starts),
        first_keys=dense(first_keys),
        latent=rows[:, :latent_dim],
        rotary=rows[:, latent_dim:] if rotary_dim else None,
        cache_scale=cache_scale,
    )
    return rows


def gather_latents(
    cache: Tensor,
    page_table: Tensor,
    key_starts: Tensor,
    keys: int,
    *,
    latent_dim: int = 512,
    rotary_dim: int = 64,
    dtype: torch.dtype | None = None,
    first_keys: Tensor | None = None,
    cache_scale: float = 1.0,
) -> Tensor:
    """Cached tokens as [keys, latent_dim + rotary_dim], for prefill in the expanded form.

    Each sequence fills the rows that `key_starts` gives it, from its key `first_keys`. Other rows
    are zeros. `dtype` is by default the cache's or, if that has 8 bits, bfloat16.
    """
    require_rank("cache", cache, *_CACHE_AXES)
    for name, size in ("keys", keys), ("latent_dim", latent_dim), ("rotary_dim", rotary_dim):
        if size < 0:
            refuse(name, "0 or more", size)
    dtype = dtype or (torch.bfloat16 if cache.element_size() == 1 else cache.dtype)
    return _gather(
        cache, keys, latent_dim, rotary_dim, dtype, page_table, key_starts, first_keys, cache_scale
    )
