"""Replacing the functions that transformers' recurrent layers call, for one model alone.

Those functions are globals of a modelling file, which every model of its kind shares. So a layer
gets a subclass whose forward is the same code, on a copy of the globals that has the replacements.
"""

import functools
import inspect
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ._model_recurrent import FORWARDS, REPLACEMENTS


def _function_of(value: object) -> Any:
    """With the kernels package installed, a replaceable function is wrapped in a module."""
    if isinstance(value, nn.Module):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if type(value) is FunctionType else None


def _named_parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


def _fits(replacement: Any, own: Any) -> bool:
    """Another version's function may have a parameter whose meaning we do not know."""
    theirs = _named_parameters(own)
    return theirs == _named_parameters(replacement)[1 : 1 + len(theirs)]


def _calls_any(function: Any, names: set[str]) -> bool:
    return not names.isdisjoint(inspect.unwrap(function).__code__.co_names)


def _rebound(function: Any, scope: dict[str, Any]) -> Any:
    """A copy, decorators included, that looks its globals up in `scope`."""
    cells, attributes = function.__closure__, dict(vars(function))
    if inner := attributes.get("__wrapped__"):
        attributes["__wrapped__"] = new = _rebound(inner, scope)
        cells = tuple(CellType(new) if x.cell_contents is inner else x for x in cells or ())
        scope = function.__globals__
    # torch.compile keeps its graphs on the code object, so the copy has one of its own.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(attributes)
    return copy


@functools.cache
def _scope_of(module_name: str) -> tuple[dict[str, Any], set[str]]:
    """A modelling file's globals with the replacements, and the names that differ."""
    original = vars(sys.modules[module_name])
    functions = {name: _function_of(value) for name, value in original.items()}
    replaced = {
        name: functools.partial(replacement, original[name])
        for name, replacement in REPLACEMENTS.items()
        if functions.get(name) and _fits(replacement, functions[name])
    }
    if not replaced:
        return original, set()
    # torch.compile finds globals by importing the module that they name.
    module = ModuleType(f"{module_name}_on_sluice")
    sys.modules[module.__name__], scope = module, vars(module)
    scope.update(original | replaced, __name__=module.__name__)
    callers = {
        name: _rebound(function, scope)
        for name, function in functions.items()
        if function and function.__module__ == module_name and _calls_any(function, {*replaced})
    }
    scope.update(callers)
    return scope, {*replaced, *callers}


def _with_fused_step(kind: Any, forward: Any) -> Any:
    """Older versions of transformers reach their cache in other ways, and keep their forward."""
    replacement = FORWARDS.get(kind.__name__)
    if replacement is None or not _calls_any(forward, {"get_recurrent_state"}):
        return forward
    if _named_parameters(forward)[1:] != _named_parameters(replacement)[2:]:
        return forward

    def fused(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return replacement(forward, self, *arguments, **options)

    return fused


def _blank(kind: Any) -> object:
    return object.__new__(_class_on_sluice(kind))


@functools.cache
def _class_on_sluice(kind: Any) -> Any:
    """The class itself, unless its forward calls a function that Sluice replaces."""
    forward = _function_of(kind.forward)
    if forward is None or not forward.__module__.startswith("transformers.models."):
        return kind
    scope, names = _scope_of(forward.__module__)
    if not _calls_any(forward, names):
        return kind

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (kind,), self.__getstate__()  # Pickle cannot find the subclass by name.

    forward = _with_fused_step(kind, _rebound(forward, scope))
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    return type(kind.__name__, (kind,), members)


def use_sluice_recurrences(model: nn.Module) -> None:
    for module in model.modules():
        if (kind := _class_on_sluice(module.__class__)) is not module.__class__:
            module.__class__ = kind
