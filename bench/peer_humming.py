"""Weights in humming-kernels, for the suites that it is a peer in."""

from typing import Any

import torch
from humming.layer import HummingLayer

FORMATS: dict[str, dict[str, Any]] = {
    "nvfp4": {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
}


def make_layer(name: str, weight: torch.Tensor) -> Any:
    """Quantises a matrix, or a bank of them."""
    layer = HummingLayer(
        *weight.shape[-2:],
        dict(FORMATS[name]),
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=weight.shape[0] if weight.ndim == 3 else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def copy_parts(layer: Any) -> dict[str, torch.Tensor]:
    return {name: part.clone() for name, part in layer.named_parameters()}
