"""A matrix in a state dict, by the names that compressed-tensors and ModelOpt give its parts."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from ._matrix import FP4_FORMATS, Matrix
from ._quantize import quantize_weights
from ._runtime import describe, refuse

_ALTERNATIVES = (
    ("weight", "weight_packed"),
    ("weight_scale", "weight_scale_inv"),
    ("weight_global_scale", "weight_scale_2"),
)
PART_NAMES = (*chain(*_ALTERNATIVES), "weight_zero_point", "weight_g_idx", "weight_shape")


def state_of(matrix: Matrix) -> dict[str, Tensor]:
    is_modelopt = matrix.global_scale is not None and not matrix.global_scale_divides
    is_packed = matrix.format in (*FP4_FORMATS, "int4") and not is_modelopt
    parts = {
        "weight_packed" if is_packed else "weight": matrix.codes,
        "weight_scale": matrix.scales,
        "weight_scale_2" if is_modelopt else "weight_global_scale": matrix.global_scale,
        "weight_zero_point": matrix.zeros,
        "weight_g_idx": matrix.group_index,
        "weight_shape": torch.tensor(matrix.shape, device="cpu") if matrix.group_size else None,
    }
    return {name: part for name, part in parts.items() if part is not None}


def matrix_from_state(state: Mapping[str, Tensor], like: Matrix, device: torch.device) -> Matrix:
    """One in the format of `like`, to which `device` rounds a plain weight. Raises KeyError."""
    codes = state["weight_packed"] if "weight_packed" in state else state["weight"]
    if codes.is_floating_point() and codes.element_size() > 1:
        if len(state) > 1:
            refuse("weight", f"{like.format} codes beside {', '.join(state)}", describe(codes))
        return quantize_weights([codes], like.format, device)[0]
    for one, other in _ALTERNATIVES:
        if one in state and other in state:
            refuse("weight", f"{one} or {other}", "both")
    matrix = Matrix(
        like.format,
        codes,
        state["weight_scale_inv"] if "weight_scale_inv" in state else state["weight_scale"],
        state.get("weight_global_scale", state.get("weight_scale_2")),
        "weight_global_scale" in state,
        state.get("weight_zero_point"),
        state.get("weight_g_idx"),
        like.group_size,
    )
    # These have defaults, so a dict that lost one would load as another weight.
    for part in ("global_scale", "zeros"):
        if getattr(like, part) is not None and getattr(matrix, part) is None:
            raise KeyError(*(state_of(like).keys() - state_of(matrix).keys() - {"weight"}))
    return matrix.checked()
