"""Stand-ins for quantised weights, which record where a loader moves their rows.

transformers renames, joins, splits and permutes a checkpoint's tensors in ways of each model's own.
Doing the same to a tensor of row numbers shows which stored rows make each parameter, with no
knowledge of the model and no value read.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ._matrix import Matrix
from ._quantize import dequantize

aten = torch.ops.aten

_MOVES = {
    *(aten.alias, aten.detach, aten.clone, aten.cat, aten.stack, aten.select, aten.slice),
    *(aten.split, aten.split_with_sizes, aten.unbind, aten.squeeze, aten.unsqueeze),
    *(aten.t, aten.transpose, aten.permute),
}
_RESHAPES = {aten.view, aten._unsafe_view}
_ROW_BITS = 32


class Untraceable(Exception):
    """Rows that cannot be packed as they are stored."""


class Sources:
    """The stored matrices, read when they are needed."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._readers: list[Callable[[], Matrix]] = []
        # Those whose values a loader needed, so that they are no longer quantised.
        self.expanded_by_loader: set[str] = set()

    def add(self, name: str, shape: tuple[int, int], read: Callable[[], Matrix]) -> "Traced":
        rows = torch.arange(shape[0]) + (len(self.names) << _ROW_BITS)
        self.names.append(name)
        self._readers.append(read)
        return Traced(self, torch.stack([2 * rows, 2 * rows + 1], 1), 1, shape[1], torch.bfloat16)

    def runs(self, rows: Tensor) -> list[tuple[str, Matrix]]:
        """Those rows, as a matrix for each run of them from one source."""
        sources, counts = torch.unique_consecutive(rows >> _ROW_BITS, return_counts=True)
        read = functools.cache(lambda source: self._readers[source]())
        indices = (rows & (1 << _ROW_BITS) - 1).split(counts.tolist())
        return [
            (self.names[source], read(source).rows(index))
            for source, index in zip(sources.tolist(), indices, strict=True)
        ]


class Traced(Tensor):
    """`trace` has this tensor's shape, but 2 along K: twice a row's number, and one more."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    sources: Sources
    trace_: Tensor
    k_axis: int

    @staticmethod
    def __new__(
        cls: type["Traced"], sources: Sources, trace: Tensor, axis: int, k: int, dtype: torch.dtype
    ) -> "Traced":
        shape = [k if each == axis else size for each, size in enumerate(trace.shape)]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.sources, self.trace_, self.k_axis = sources, trace.contiguous(), axis
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"Traced({list(self.shape)})"

    def matrices(self) -> list[Matrix]:
        """Of one that is [N, K]."""
        if (self.dim(), self.k_axis) != (2, 1):
            raise Untraceable("it is quantised along another axis than its inputs")
        return [matrix for _, matrix in self.sources.runs(self.trace_[:, 0] // 2)]

    def expand_values(self, is_for_loader: bool = False) -> Tensor:
        rows = self.trace_.select(self.k_axis, 0) // 2
        runs = self.sources.runs(rows.flatten())
        if is_for_loader:
            self.sources.expanded_by_loader.update(name for name, _ in runs)
        values = torch.cat([dequantize(matrix, self.dtype) for _, matrix in runs])
        return values.view(*rows.shape, -1).movedim(-1, self.k_axis).contiguous()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"a quantised weight cannot be changed while it loads, by {op}")
        try:
            return _follow(op, args, kwargs)
        except (Untraceable, IndexError, RuntimeError):
            # A true error of the caller's is raised again by this.
            args, kwargs = tree_map_only(cls, lambda x: x.expand_values(True), (args, kwargs))
            return op(*args, **kwargs)


def _follow(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if not all(isinstance(each, Traced) for each in tensors):
        raise Untraceable
    first = tensors[0]
    k = first.shape[first.k_axis]
    if op is aten._to_copy.default and kwargs.get("device", first.device) == first.device:
        dtype = kwargs.get("dtype", first.dtype)
        if dtype in (torch.bfloat16, torch.float16, torch.float32):
            return Traced(first.sources, first.trace_, first.k_axis, k, dtype)
    if op.overloadpacket not in _MOVES | _RESHAPES or op is aten.view.dtype:
        raise Untraceable
    shapes = op(*tree_map_only(Traced, _as_meta, args), **kwargs)
    traces = tree_map_only(Traced, lambda each: each.trace_, args)
    if op.overloadpacket in _RESHAPES:
        traces = traces[0], _reshaped(first, list(shapes.shape))
    traces = op(*traces, **kwargs)
    if len(tree_leaves(traces)) != len(tree_leaves(shapes)):
        raise Untraceable

    def wrap(real: Tensor, trace: Tensor) -> Traced:
        axes = [i for i, size in enumerate(real.shape) if size != trace.shape[i]]
        if len(axes) != 1 or (real.shape[axes[0]], trace.shape[axes[0]]) != (k, 2):
            raise Untraceable
        starts, ends = trace.unbind(axes[0])
        if not torch.equal(starts | 1, ends) or torch.equal(starts, ends):
            raise Untraceable
        return Traced(first.sources, trace, axes[0], k, real.dtype)

    return tree_map(wrap, shapes, traces)


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _reshaped(source: Traced, shape: list[int]) -> list[int]:
    """The trace's shape, if K stays an axis of its own."""
    own = source.shape[source.k_axis], math.prod(source.shape[source.k_axis + 1 :])
    for axis, size in enumerate(shape):
        if (size, math.prod(shape[axis + 1 :])) == own:
            return [*shape[:axis], 2, *shape[axis + 1 :]]
    raise Untraceable
