"""Moving the accepted drafts of a tree into place."""

import sluice
from torch import Tensor

from ._runtime import dense, dense_rows, describe, operator, refuse, run


@operator("move_cache", lambda *arguments: None, mutates=("key_cache", "value_cache", "key_scales"))
def _move_cache(
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_scales: Tensor | None,
    slots: Tensor,
    path: Tensor,
    query_starts: Tensor | None,
) -> None:
    spec: dict[str, object] = {"head_dim": key_cache.shape[-1], "cache": key_cache.dtype}
    if value_cache is not None:
        spec |= {"kv_heads": key_cache.shape[-2], "value_dim": value_cache.shape[-1]}
    run(
        sluice.CacheMovePlan,
        spec,
        key_cache,
        key_cache=key_cache,
        value_cache=value_cache,
        key_scales=key_scales,
        slots=dense(slots),
        path=dense_rows(path),
        query_starts=dense(query_starts),
    )


def move_cache(
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    path: Tensor,
    *,
    key_scales: Tensor | None = None,
    query_starts: Tensor | None = None,
) -> None:
    """Moves the accepted drafts of each sequence's tree to the slots of its first drafts, in place.

    `path` is that of `rejection_sample`, and `slots` [...] is where each sequence's last token and
    then its drafts were written. The pools are those of `write_cache`. With no `value_cache`, they
    are those of `write_latents` or `write_indexer`. Paged ones may have a first axis of layers.
    """
    for name, pool in (("key_cache", key_cache), ("value_cache", value_cache)):
        if pool is not None and pool.dim() < 3:
            refuse(name, "a pool of three to five axes", describe(pool))
    _move_cache(key_cache, value_cache, key_scales, slots.flatten(), path, query_starts)
