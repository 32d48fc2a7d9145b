"""Experts of transformers' models, read by what they declare to its experts registry."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._experts import Experts
from ._matrix import Matrix
from ._quantize import quantize_weights, suits
from ._traced import Traced, Untraceable

# To round each GEMM of a module to, in order. None leaves a weight as it is.
Formats = tuple[str | None, ...]

_MOST_FUSED_EXPERTS = 1024
_DECLARATIONS = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _DECLARATIONS)


def _up_name(module: nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def obstacle(module: nn.Module, formats: Formats) -> str | None:
    """Why `Experts` cannot stand in for the module."""
    known = {name + tail for name in (_up_name(module), "down_proj") for tail in ("", "_bias")}
    others = [name for name in module.state_dict() if name not in known]
    if others or getattr(module, "has_post_expert_norm", False):
        return f"its experts have more than linear layers: {', '.join(others) or 'a norm'}"
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are sharded"
    for name, format in zip((_up_name(module), "down_proj"), formats, strict=True):
        weights = _as_rows(module, name)
        is_rounded = format is not None and suits(format, weights.shape[2])
        if weights.dtype == torch.float32 and not (is_rounded or isinstance(weights, Traced)):
            return "Sluice has no grouped GEMM in float32"
    return None


def _as_rows(module: nn.Module, name: str) -> Tensor:
    """[E, N, K]."""
    weights = getattr(module, name).detach()
    return weights.transpose(1, 2) if module.is_transposed else weights


class ModelActivation(nn.Module):
    """What the model's own module does between its GEMMs. That module no longer has weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Tensor:
        if not self.module.has_gate:
            return self.module.act_fn(*inputs)
        if getattr(self.module, "is_concatenated", True):
            return self.module._apply_gate(torch.cat(inputs, -1))
        return self.module._apply_gate(torch.stack(inputs, -1).flatten(-2))


def _fused_function(activation: ModelActivation, inner: int) -> tuple[str, float] | None:
    """The function of Sluice's that gives the same values, from near zero to beyond any clamp."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 5, 256, device="cpu").unsqueeze(1)
    gate, up = torch.randn(2, 256, inner, generator=generator, device="cpu") * sizes
    up = up.flip(0)
    if not activation.module.has_gate:
        given = activation(up.clone())  # It may work in place.
        return ("relu2", 7.0) if torch.equal(given, up.relu().square()) else None
    given, huge = activation(gate, up), torch.full((1, inner), 1e6, device="cpu")
    # A clamped gate gives its limit for a huge gate and an up of 0, unless the limit is tiny.
    limit = round(float(activation(huge, torch.zeros_like(huge)).flatten()[0]), 3)
    clamped = gate.clamp(max=limit)
    candidates = {
        "swiglu": functional.silu(gate) * up,
        "geglu": functional.gelu(gate) * up,
        "geglu-tanh": functional.gelu(gate, approximate="tanh") * up,
        "clamped-swiglu": clamped * (1.702 * clamped).sigmoid() * (up.clamp(-limit, limit) + 1),
    }
    for name, values in candidates.items():
        bound = 1e-5 * values.abs() + 1e-6 * (up.abs() + 1)
        if given.shape == values.shape and ((given - values).abs() <= bound).all():
            return name, limit if name == "clamped-swiglu" else 7.0
    return None


def _halves(module: nn.Module, stacked: Tensor) -> list[Tensor]:
    """The gate's and the up's parts of [E, N, ...], or only the up's."""
    if not module.has_gate:
        return [stacked]
    if getattr(module, "is_concatenated", True):
        return list(stacked.chunk(2, 1))
    return [stacked[:, 0::2], stacked[:, 1::2]]


def _matrices(banks: list[Tensor], format: str | None, device: torch.device) -> list[list[Matrix]]:
    """For each of the banks that are packed as one, a matrix for each expert."""
    weights = []
    for parts in zip(*(bank.unbind() for bank in banks), strict=True):
        if isinstance(parts[0], Traced):
            runs = [part.matrices() for part in parts]
            if any(len(run) > 1 for run in runs):
                raise Untraceable("an expert is made of several stored matrices")
            weights.append([run[0] for run in runs])
        elif format is not None and suits(format, parts[0].shape[1]):
            weights.append(quantize_weights(parts, format, device))
        else:
            weights.append([Matrix.plain(part) for part in parts])
    return [list(bank) for bank in zip(*weights, strict=True)]


def convert_experts(module: nn.Module, formats: Formats, device: torch.device) -> Experts:
    """The module gives up its weights."""
    up_name = _up_name(module)
    stacked = _as_rows(module, up_name)
    *gate, up = _matrices(_halves(module, stacked), formats[0], device)
    (down,) = _matrices([_as_rows(module, "down_proj")], formats[1], device)
    options: dict[str, Any] = {"activation": ModelActivation(module)}
    if len(up) <= _MOST_FUSED_EXPERTS:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if fused := _fused_function(options["activation"], up[0].shape[0]):
                options["activation"], options["limit"] = fused
    if module.has_bias:
        biases = _halves(module, getattr(module, f"{up_name}_bias"))
        options |= zip(("gate_bias", "up_bias")[-len(biases) :], biases, strict=True)
        options["down_bias"] = module.down_proj_bias
    dtype = stacked.dtype
    experts = Experts(gate[0] if gate else None, up, down, device=device, dtype=dtype, **options)
    for name, _ in list(module.named_parameters(recurse=False)):
        delattr(module, name)
    return experts
