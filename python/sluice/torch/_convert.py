"""Replacing a model's linear layers and experts with Sluice's, in place."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import cycle
from typing import TypeVar

import sluice
import torch
from torch import Tensor, nn

from ._linear import Linear
from ._linear_subclasses import acts_as_linear
from ._matrix import PLAIN_DTYPES, Matrix, format_name
from ._model_experts import Formats, convert_experts, is_experts, obstacle
from ._packed import PackedModule
from ._quantize import SCALE_BLOCKS, quantize_weights, suits
from ._runtime import refuse
from ._traced import Traced, Untraceable

Model = TypeVar("Model", bound=nn.Module)
Progress = Callable[[list[list[str]]], Iterable[list[str]]]

_IGNORED = "ignored"
_TIED = "its weight is shared with another module"
_NAMED_AT_MOST = 4
_BANK_NAMES = ("gate_up_proj", "gate_proj", "up_proj"), ("down_proj",)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _weight_of(module: nn.Module) -> Tensor:
    return module.weight.detach().t() if _is_conv1d(module) else module.weight.detach()


def checked_format(format: str | sluice.WeightFormat) -> str:
    name = format if isinstance(format, str) else format_name(format)
    if name not in SCALE_BLOCKS and name not in PLAIN_DTYPES:
        refuse("format", f"one of {', '.join([*SCALE_BLOCKS, *PLAIN_DTYPES])}", name)
    return name


class Conversion:
    """`kept` says why each layer is not on Sluice, or not in the format asked for."""

    def __init__(
        self,
        model: nn.Module,
        format: str | None,
        ignore: Sequence[str],
        device: torch.device | None = None,
    ) -> None:
        self.model, self.device = model, device
        self.format = None if format in PLAIN_DTYPES else format
        self.dtype = PLAIN_DTYPES.get(format or "")
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.kept: dict[str, str] = {}
        self._expected: set[str] = set()
        self._embeddings = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
        self._aliases: dict[str, list[str]] = {}
        self._formats: dict[str, Formats] = {}

    def run(self, progress: Progress = iter, packs_plain: bool = False) -> None:
        """With `packs_plain`, layers that are not to be quantised still move to Sluice."""
        groups = self._plan(packs_plain or self.dtype is not None)
        for names in progress(groups):
            try:
                self._convert_group(names)
            except sluice.Error as error:
                error.args = (f"{', '.join(names)}: {error}",)
                raise

    def keep(self, name: str, reason: str, is_expected: bool = False) -> None:
        self.kept[name] = reason
        if is_expected:
            self._expected.add(name)

    def report(self) -> None:
        """Lists all on the model, and warns of those that a user would not expect."""
        self.model.sluice_kept = self.kept
        by_reason = defaultdict(list)
        for name, reason in self.kept.items():
            if name not in self._expected:
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            warnings.warn(f"Sluice did not convert {_listed(names)}: {reason}", stacklevel=3)

    def make_batch_invariant(self) -> None:
        """All of Sluice's layers. It warns of the GEMMs that are left to PyTorch."""
        left = []
        for name, module in self.model.named_modules():
            if isinstance(module, PackedModule):
                module.batch_invariant = True
            elif name in self.kept or _is_router(name, module):
                left.append(name)
        if left:
            warnings.warn(f"PyTorch runs {_listed(left)}: not batch-invariant", stacklevel=3)

    def _plan(self, packs_plain: bool) -> list[list[str]]:
        """Layers that share a global scale are converted together, and the largest go first."""
        holders = Counter(id(x) for each in self.model.modules() for x in each.parameters(False))
        first_names: dict[int, str] = {}
        groups: dict[object, list[str]] = defaultdict(list)
        sizes: Counter[object] = Counter()
        for name, module in self.model.named_modules(remove_duplicate=False):
            first = first_names.setdefault(id(module), name)
            self._aliases.setdefault(first, []).append(name)
            is_tied = any(holders[id(each)] > 1 for each in module.parameters(False))
            if first != name or not self._choose(name, module, is_tied, packs_plain):
                continue
            key: object = name
            if self._formats[name] == ("nvfp4",):
                weight = _weight_of(module)
                key = sluice.fusion_group(name), weight.dtype, weight.device
            groups[key].append(name)
            sizes[key] += sum(each.numel() for each in module.parameters(False))
        return [groups[key] for key, _ in sizes.most_common()]

    def _choose(self, name: str, module: nn.Module, is_tied: bool, packs_plain: bool) -> bool:
        """Whether to convert the module, and to which format."""
        own = list(module.parameters(False))
        if not (isinstance(module, nn.Linear) or _is_conv1d(module) or is_experts(module)):
            if isinstance(module, PackedModule) and self.format not in (None, module.format):
                self.keep(name, f"it is already on Sluice, in {module.format}")
            if "expert" in name.lower() and any(each.dim() == 3 for each in own):
                self.keep(name, "it does not use transformers' experts interface")
            return False
        is_stored = any(isinstance(each, Traced) for each in own)
        is_ignored = self._ignores(name)
        role = "" if is_experts(module) else sluice.protected_role(name)
        formats: Formats = (None if is_ignored or role else self.format,)
        if is_experts(module):
            banks = [self._ignores(*(f"{name}.{leaf}" for leaf in each)) for each in _BANK_NAMES]
            formats = tuple(None if is_kept else formats[0] for is_kept in banks)
            is_ignored = is_ignored or all(banks)
        if reason := _TIED if is_tied else _obstacle(module, formats):
            is_head = is_tied and any(id(each) in self._embeddings for each in own)
            self.keep(name, reason, is_expected=bool(role) or is_ignored or is_head)
            return False
        # Models reach into their routers, and may run them in another type.
        if not is_stored and (is_ignored or role == "router" or (role and not packs_plain)):
            self.keep(name, _IGNORED if is_ignored else role, is_expected=True)
            return False
        if role and self.format:
            self.keep(name, role, is_expected=True)
        format = formats[0]
        if format and not is_experts(module) and not suits(format, _weight_of(module).shape[1]):
            self.keep(name, _misfit(format))
            formats = (None,)
            if not packs_plain:
                return False
        self._formats[name] = formats
        return True

    def _ignores(self, *names: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in self.ignore)

    def _convert_group(self, names: list[str]) -> None:
        modules = [self.model.get_submodule(name) for name in names]
        try:
            converted = self._convert(modules, self._formats[names[0]])
        except (Untraceable, sluice.Error) as error:
            if not expand_parameters(modules[0]):
                raise
            self.keep(names[0], f"{error}; it is dequantised")
            if is_experts(modules[0]) and obstacle(modules[0], (None, None)):
                return
            converted = self._convert(modules, (None, None))
        for name, old, new in zip(names, modules, converted, strict=True):
            for asked, got in zip(self._formats[name], cycle(new.format.split("/"))):
                if asked and asked != got:
                    self.keep(name, _misfit(asked))
            new.is_conv1d = _is_conv1d(old)
            for alias in self._aliases[name]:
                parent, _, leaf = alias.rpartition(".")
                setattr(self.model.get_submodule(parent), leaf, new.train(old.training))

    def _convert(self, modules: list[nn.Module], formats: Formats) -> list[PackedModule]:
        device = self.device or next(modules[0].parameters()).device
        if is_experts(modules[0]):
            return [convert_experts(modules[0], formats, device)]
        weights = [_weight_of(module) for module in modules]
        if isinstance(weights[0], Traced):
            each = [weights[0].matrices()]
        elif (format := formats[0]) is None:
            each = [[Matrix.plain(weights[0])]]
        else:
            each = [[x] for x in quantize_weights(weights, format, device)]
        return [
            Linear(matrices, module.bias, device=device, dtype=weights[0].dtype)
            for module, matrices in zip(modules, each, strict=True)
        ]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_AT_MOST} more" if names[_NAMED_AT_MOST:] else ""
    return ", ".join(names[:_NAMED_AT_MOST]) + more


def _is_router(name: str, module: nn.Module) -> bool:
    """Most are of a class of their model's, and no nn.Linear."""
    has_matrix = any(each.dim() == 2 for each in module.parameters(False))
    return has_matrix and sluice.protected_role(name) == "router"


def _misfit(format: str) -> str:
    return f"{format} needs K to be a multiple of {SCALE_BLOCKS[format]}"


def _obstacle(module: nn.Module, formats: Formats) -> str | None:
    """Why a module of Sluice's would not do all that this one does."""
    if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
        return "it has hooks"
    for each in module.parameters():
        if each.dtype not in PLAIN_DTYPES.values() or each.numel() == 0:
            return f"it has a parameter {each.dtype}{list(each.shape)}"
        if type(each) not in (nn.Parameter, Traced):
            return f"it has a parameter of class {type(each).__name__}"
    if is_experts(module):
        return obstacle(module, formats)
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "its parent multiplies by its weight"
    if others := module.state_dict().keys() - {"weight", "bias"}:
        return f"it has more than a weight and a bias: {', '.join(sorted(others))}"
    if not _is_conv1d(module) and not acts_as_linear(module):
        return f"{type(module).__name__} has a forward of its own"
    return None


def expand_parameters(model: nn.Module) -> list[str]:
    """Dequantises the parameters that are still stand-ins, and returns their names."""
    expanded: dict[int, tuple[Tensor, nn.Parameter]] = {}
    names = []
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if isinstance(parameter, Traced):
            if id(parameter) not in expanded:
                expanded[id(parameter)] = parameter, nn.Parameter(parameter.expand_values())
            holder, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(holder), leaf, expanded[id(parameter)][1])
            names.append(name)
    return names


def quantize_(
    model: Model,
    format: str | sluice.WeightFormat = "nvfp4",
    *,
    ignore: Sequence[str] = (),
    batch_invariant: bool = False,
) -> Model:
    """Replaces the model's linear layers and experts with Sluice's, in that format. Returns it.

    Output heads, routers and vision towers stay, as do layers whose names match a shell pattern in
    `ignore`. `model.sluice_kept` then says why each stayed. A plain format, such as "bf16", first
    casts the whole model.

    With `batch_invariant`, Sluice's layers give a row the same bits in any batch, and output heads
    move to Sluice too, unquantised.
    """
    format = checked_format(format)
    if isinstance(model, nn.Linear) or is_experts(model):
        refuse("model", "a module that holds layers; see Linear.from_linear", type(model).__name__)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            refuse(name, "a parameter with values", "one on the meta device")
    if format in PLAIN_DTYPES:
        model.to(PLAIN_DTYPES[format])
    if transformers := sys.modules.get("transformers"):
        from ._quantizer import mark_quantized

        for each in model.modules():
            if isinstance(each, transformers.PreTrainedModel):
                mark_quantized(each, format)
    conversion = Conversion(model, format, ignore)
    conversion.run(packs_plain=batch_invariant)
    conversion.report()
    if batch_invariant:
        conversion.make_batch_invariant()
    return model
