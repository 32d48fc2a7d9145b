"""A checkpoint as the state dict of its dequantised folder, with no weight yet dequantised."""

from functools import partial
from typing import Any

import sluice
import torch
from safetensors import safe_open
from torch import Tensor

from ._matrix import Matrix
from ._traced import Sources, Traced


def stand_in_state(checkpoint: sluice.Checkpoint, sources: Sources) -> dict[str, Any]:
    """Quantised weights are `Traced`. The others are slices of files, as transformers has them."""
    files: list[Any] = [safe_open(path, framework="pt") for path in checkpoint.files()]
    state: dict[str, Any] = {
        name: files[checkpoint.tensor_info(name).file].get_slice(name)
        for name in checkpoint.tensor_names()
    }

    def trace(name: str, read: partial[sluice.MatrixView]) -> Traced:
        view = read()
        return sources.add(name, (view.n(), view.k()), lambda: Matrix.from_view(read()))

    conv1d_layers = set(sluice.conv1d_layers(checkpoint))
    for layer in checkpoint.matrix_names():
        if checkpoint.matrix(layer).scales is not None:
            for name in checkpoint.matrix_tensor_names(layer):
                del state[name]
            weight = trace(layer, partial(checkpoint.matrix, layer))
            state[f"{layer}.weight"] = weight.t() if layer in conv1d_layers else weight
    for bank in checkpoint.bank_names():
        info = checkpoint.bank_info(bank)
        if info.stacked_tensors and not sluice.is_plain(info.format):
            for name in info.stacked_tensors:
                del state[name]
            experts = [
                trace(bank, partial(checkpoint.expert, bank, i)) for i in range(info.experts)
            ]
            is_transposed = info.stacked_tensors[0].endswith("_blocks")
            state[bank] = torch.stack(experts).transpose(1, 2 if is_transposed else 1)
    for split in sluice.split_experts(checkpoint):
        state[split.tensor] = _restacked(split, state)
    return state


def _restacked(split: sluice.SplitExperts, state: dict[str, Any]) -> Tensor:
    """Takes the experts' layers out of the state."""
    leaf, slabs = "bias" if split.is_bias else "weight", []
    for layers in split.layers:
        parts = [state.pop(f"{layer}.{leaf}")[...] for layer in layers]
        slab = torch.stack(parts, 1).flatten(0, 1) if split.is_interleaved else torch.cat(parts)
        slabs.append(slab.t() if split.is_transposed and not split.is_bias else slab)
    return torch.stack(slabs).reshape(split.shape)
