"""What `Linear.weight` is, for model code that reads it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from ._runtime import refuse


class WeightView(Tensor):
    """A read-only tensor whose values are made each time that an operator reads them."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    values_of: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type["WeightView"], like: Tensor, device: torch.device, values_of: Callable[[], Tensor]
    ) -> "WeightView":
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.values_of = values_of
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    def __repr__(self) -> str:
        return repr(self.values_of())

    @property
    def data(self) -> "WeightView":
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        refuse("weight", "Linear.overwrite_() to change it", "an assignment")

    def tolist(self) -> Any:
        return self.values_of().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_of().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, formal in enumerate(op._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(formal.name)
            is_written = formal.alias_info is not None and formal.alias_info.is_write
            if is_written and any(isinstance(each, cls) for each in tree_leaves(given)):
                refuse("weight", "Linear.overwrite_() to change it", op)
        # A view stays read-only, since a write through it would go to a temporary and be lost.
        if op.is_view and isinstance(args[0], cls) and op.overloadpacket is not torch.ops.aten.to:
            base, *rest = args
            like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")

            def values_of(index: int) -> Tensor:
                return tree_leaves(op(base.values_of(), *rest, **kwargs))[index]

            views, tree = tree_flatten(op(like, *rest, **kwargs))
            wrapped = [cls(x, base.device, partial(values_of, i)) for i, x in enumerate(views)]
            return tree.unflatten(wrapped)
        args, kwargs = tree_map_only(cls, lambda each: each.values_of(), (args, kwargs))
        return op(*args, **kwargs)
