"""Telling whether a subclass of nn.Linear with a forward of its own, such as Falcon's, is one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class _Formulas(TorchDispatchMode):
    """Writes down how each tensor was computed."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__()
        self.known = [(tensor, name) for name, tensor in named.items()]

    def of(self, value: object) -> str:
        return next((formula for tensor, formula in self.known if tensor is value), "other")

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is aten.t.default or (op is aten.permute.default and list(args[1]) == [1, 0]):
            formula = f"{self.of(args[0])}.T"
        else:
            names = ", ".join([*map(self.of, args), *(kwargs or ())])
            formula = f"{op.overloadpacket.__name__}({names})"
        self.known.insert(0, (result, formula))
        return result


def acts_as_linear(module: nn.Linear) -> bool:
    if type(module).forward is nn.Linear.forward:
        return True
    own = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for name, each in module.named_parameters()
    }
    input = own["weight"].new_empty(3, own["weight"].shape[1])
    try:
        with _Formulas(own | {"input": input}) as formulas:
            output = torch.func.functional_call(module, own, (input,))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    if "bias" not in own:
        return formulas.of(output) == "mm(input, weight.T)"
    return formulas.of(output) in ("add(mm(input, weight.T), bias)", "addmm(bias, input, weight.T)")
