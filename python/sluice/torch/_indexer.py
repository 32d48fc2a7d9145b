"""The indexer of sparse attention: its cache write, its scores, and their top-k."""

import sluice
import torch
from torch import Tensor

from ._runtime import aligned, bucket, dense, dense_rows, operator, refuse, require_rank, run


def _allocate_queries(key: Tensor, query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    codes = query.new_empty(query.shape, dtype=torch.float8_e4m3fn)
    return codes, query.new_empty(query.shape[:2], dtype=torch.float32)


@operator("write_indexer", _allocate_queries, mutates=("key_cache", "key_scales"))
def _write(
    key: Tensor,
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    key_scales: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin: Tensor | None,
    norm: Tensor | None,
    norm_bias: Tensor | None,
    interleaved: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    codes, scaled = _allocate_queries(key, query)
    spec = {
        "heads": query.shape[1],
        "head_dim": query.shape[2],
        "rotary_dim": 0 if cos_sin is None else cos_sin.shape[1],
        "dtype": query.dtype,
        "interleaved": interleaved,
    }
    run(
        sluice.IndexerWritePlan,
        spec,
        key_cache,
        key=dense_rows(key),
        query=dense_rows(query),
        weights=dense_rows(weights),
        key_cache=key_cache,
        key_scales=key_scales,
        query_output=codes,
        weights_output=scaled,
        slots=dense(slots),
        positions=dense(positions),
        cos_sin=dense(cos_sin),
        norm=dense(norm),
        norm_bias=dense(norm_bias),
        epsilon=eps,
    )
    return codes, scaled


def write_indexer(
    key: Tensor,
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    key_scales: Tensor,
    slots: Tensor,
    *,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    norm: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Stores `key` [tokens, D] in FP8 at `slots`, after any LayerNorm and RoPE.

    It returns `query` [tokens, heads, D] and `weights` [tokens, heads] as `indexer_scores` takes
    them. `key_cache` is [pages, page size, D], and `key_scales` float32 [pages, page size].
    """
    require_rank("query", query, "tokens", "heads", "D")
    if cos_sin is not None:
        require_rank("cos_sin", cos_sin, "positions", "rotary_dim")
    tensors = key, query, weights, key_cache, key_scales, slots, positions, cos_sin, norm, norm_bias
    return _write(*tensors, interleaved, eps)


def _allocate_scores(query: Tensor, width: int, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    lengths = query.new_empty(query.shape[0], dtype=torch.int32)
    return (
        query.new_empty(query.shape[0], width, dtype=torch.float32),
        lengths,
        torch.empty_like(lengths),
    )


@operator("indexer_scores", _allocate_scores)
def _scores(
    query: Tensor,
    width: int,
    weights: Tensor,
    key_cache: Tensor,
    key_scales: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    query_starts: Tensor | None,
    max_query_length: int | None,
    masks: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, lengths, sequences = _allocate_scores(query, width)
    if masks:
        scores.fill_(-torch.inf)
    spec: dict[str, object] = {
        "heads": query.shape[1],
        "head_dim": query.shape[2],
        "page_size": key_cache.shape[1],
    }
    run(
        sluice.IndexerScoresPlan,
        spec,
        query,
        query=aligned(query),
        weights=dense_rows(weights),
        key_cache=key_cache,
        key_scales=key_scales,
        page_table=dense_rows(page_table),
        key_lengths=dense(key_lengths),
        query_starts=dense(query_starts),
        scores=scores,
        lengths=lengths,
        sequences=sequences,
        max_query_length=max_query_length,
    )
    return scores, lengths, sequences


def indexer_scores(
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    key_scales: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    query_starts: Tensor | None = None,
    *,
    max_query_length: int | None = None,
    masks: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's scores of the keys up to its own, how many those are, and its sequence.

    The scores are as wide as `page_table` has slots, with -inf past a token's length. `masks=False`
    leaves that part unwritten, which is enough for `top_k` with the lengths.
    """
    require_rank("query", query, "tokens", "heads", "D")
    require_rank("key_cache", key_cache, "pages", "page size", "D")
    require_rank("page_table", page_table, "sequences", "most pages")
    tensors = weights, key_cache, key_scales, page_table, key_lengths, query_starts
    return _scores(
        query, page_table.shape[1] * key_cache.shape[1], *tensors, max_query_length, masks
    )


def _allocate_choices(scores: Tensor, k: int, *others: object) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int32)


@operator("top_k", _allocate_choices)
def _top_k(
    scores: Tensor,
    k: int,
    lengths: Tensor | None,
    sequences: Tensor | None,
    page_table: Tensor | None,
    page_size: int,
) -> Tensor:
    output = _allocate_choices(scores, k)
    spec: dict[str, object] = {
        "k": k,
        "max_rows": bucket(len(scores)),
        "max_length": bucket(scores.shape[1]),
        "page_size": page_size,
    }
    run(
        sluice.TopKPlan,
        spec,
        scores,
        scores=dense_rows(scores),
        lengths=dense(lengths),
        sequences=dense(sequences),
        page_table=dense_rows(page_table),
        output=output,
    )
    return output


def top_k(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    sequences: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    page_size: int = 0,
) -> Tensor:
    """The positions of each row's k largest float32 scores, ascending, then -1 if it has fewer.

    Among equals the earliest win. With `page_table` and `page_size` they are slots of a cache, and
    `sequences` gives each row's row of the table.
    """
    require_rank("scores", scores, "rows", "width")
    if k < 1:
        refuse("k", "1 or more", k)
    return _top_k(scores, k, lengths, sequences, page_table, page_size)
