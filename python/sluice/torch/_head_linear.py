"""The per-head GEMMs with which MLA absorbs queries and expands outputs."""

import sluice
from torch import Tensor

from ._matrix import Matrix, operator_arguments
from ._runtime import aligned, describe, operator, refuse, require_rank, run


def matrix_of_heads(weight: Tensor | Matrix, input: Tensor) -> Matrix:
    """The weight, if the heads of [tokens, heads, D] can share its rows equally."""
    matrix = Matrix.plain(weight) if isinstance(weight, Tensor) else weight
    heads = input.shape[1]
    if heads == 0 or matrix.shape[0] % heads != 0:
        refuse("weight", f"as many rows for each head of {describe(input)}", list(matrix.shape))
    return matrix


def _allocate(input: Tensor, output_dim: int, *others: object) -> Tensor:
    return input.new_empty(*input.shape[:2], output_dim)


@operator("head_linear", _allocate)
def _head_linear(
    input: Tensor,
    output_dim: int,
    first_row: int,
    transposed: bool,
    codes: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    group_index: Tensor | None,
    format: str,
    divides: bool,
    group_size: int,
) -> Tensor:
    output = _allocate(input, output_dim)
    matrix = Matrix(format, codes, scales, global_scale, divides, zeros, group_index, group_size)
    matrix = matrix.to(codes.device)
    weight = matrix.view()
    spec = {
        "format": weight.format,
        "heads": input.shape[1],
        "input_dim": input.shape[2],
        "output_dim": output_dim,
        "transposed": transposed,
        "head_rows": len(codes) // input.shape[1],
        "first_row": first_row,
        "dtype": input.dtype,
    }
    run(sluice.HeadLinearPlan, spec, input, input=aligned(input), weight=weight, output=output)
    return output


def head_linear(
    input: Tensor,
    weight: Tensor | Matrix,
    *,
    first_row: int = 0,
    rows: int | None = None,
    transposed: bool = False,
) -> Tensor:
    """input[:, h] @ W.T for each head h of [tokens, heads, D], or input[:, h] @ W if `transposed`.

    Each head has an equal share of the weight's rows, and W is `rows` of them from `first_row`: by
    default the rest or, if `transposed`, D. With MLA's kv_b_proj, `transposed=True` absorbs, and
    `first_row=qk_nope_head_dim` expands.
    """
    require_rank("input", input, "tokens", "heads", "D")
    matrix = matrix_of_heads(weight, input)
    (n, k), (_, heads, width) = matrix.shape, input.shape
    if rows is None:
        rows = width if transposed else n // heads - first_row
    if rows < 1 or (transposed and rows != width):
        refuse("rows", width if transposed else "1 or more", rows)
    output_dim = k if transposed else rows
    return _head_linear(input, output_dim, first_row, transposed, *operator_arguments(matrix))
