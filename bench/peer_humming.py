"""Weights in humming-kernels, for the suites that it is a peer in."""

from typing import Any

import torch
from humming.layer import HummingLayer
from peer_timing import Row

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
# It has no NVFP4 by FP8, so that is held against its MXFP4.
FORMATS |= {"mxfp4-a8": FORMATS["mxfp4"], "nvfp4-a8": FORMATS["mxfp4"], "int4-a8": FORMATS["int4"]}


def is_w4a8(name: str) -> bool:
    return name.endswith("-a8")


def inputs_for(name: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
    """The arguments that give it these rows."""
    if not is_w4a8(name):
        return {"inputs": values}
    scales = torch.ones(len(values), 1, device="cuda")
    return {"inputs": values.to(torch.float8_e4m3fn), "input_scale": scales}


def add_time(row: Row, us: float) -> None:
    row.setdefault("peers", {})["humming-a8" if is_w4a8(row["format"]) else "humming"] = us
    if is_w4a8(row["format"]) and row["m"] >= (64 if row["suite"] == "linear" else 512):
        row["target_us"] = (1.1 if row["format"] == "nvfp4-a8" else 0.95) * us


def make_layer(name: str, weight: torch.Tensor) -> Any:
    """Quantises a matrix, or a bank of them."""
    layer = HummingLayer(
        *weight.shape[-2:],
        dict(FORMATS[name]),
        {"dtype": "float8e4m3"} if is_w4a8(name) else None,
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
