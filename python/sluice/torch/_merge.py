"""The merge of attention's results over separate sets of keys."""

import sluice
from torch import Tensor

from ._runtime import aligned, dense, describe, operator, refuse, require_axes, rows_of, run


def _allocate(first: Tensor, first_lse: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), first_lse.new_empty(first_lse.shape)


@operator("merge_attention", _allocate)
def _merge(
    first: Tensor, first_lse: Tensor, others: Tensor, others_lse: Tensor
) -> tuple[Tensor, Tensor]:
    output, lse = _allocate(first, first_lse)
    if len(first) == 0:
        return output, lse
    run(
        sluice.MergeAttentionPlan,
        {"heads": first.shape[1], "value_dim": first.shape[2], "dtype": first.dtype},
        first,
        first=aligned(first),
        first_lse=dense(first_lse),
        others=aligned(others),
        others_lse=dense(others_lse),
        output=output,
        lse=lse,
    )
    return output, lse


def merge_attention(
    first: Tensor, first_lse: Tensor, others: Tensor, others_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and LSE over all keys, from those that `return_lse` gave over separate sets.

    `first` is [..., heads, D]. `others` has that shape, or is a stack of such outputs. An LSE has
    all but the last axis of its output.
    """
    require_axes("first", first, "heads", "D")
    is_stack = others.dim() > first.dim()
    if others.shape[is_stack:] != first.shape:
        refuse("others", f"{list(first.shape)}, or a stack of those", describe(others))
    for name, given, owner in (("first_lse", first_lse, first), ("others_lse", others_lse, others)):
        if given.shape != owner.shape[:-1]:
            refuse(name, list(owner.shape[:-1]), describe(given))
    rows = rows_of(first, 2)
    stack = (others.shape[0] if is_stack else 1, *rows.shape)
    output, lse = _merge(
        rows, rows_of(first_lse), others.reshape(stack), others_lse.reshape(stack[:-1])
    )
    return output.view(first.shape), lse.view(first_lse.shape)
