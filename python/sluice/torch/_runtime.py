"""What all operators share: PyTorch's streams, the cache of plans, and their registration."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import sluice
import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)

# Every tensor is used on PyTorch's current stream, so its allocator already keeps the memory safe.
borrow = sluice.TensorView.borrow

_plans: dict[tuple[object, ...], Any] = {}
_used_gpus: set[int] = set()


def refuse(operand: str, expected: object, got: object) -> NoReturn:
    error = sluice.Error(f"{operand}: expected {expected}, got {got}")
    error.code = sluice.ErrorCode.InvalidArgument
    raise error


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def require_axes(operand: str, tensor: Tensor, *axes: str) -> None:
    """Requires those last axes, after any number of others."""
    if tensor.dim() < len(axes):
        refuse(operand, f"[..., {', '.join(axes)}]", describe(tensor))


def require_rank(operand: str, tensor: Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes):
        refuse(operand, f"[{', '.join(axes)}]", describe(tensor))


@functools.cache
def _wrapped_stream(ordinal: int, handle: int) -> sluice.Stream:
    _used_gpus.add(ordinal)
    return sluice.Context.cuda(ordinal).wrap_stream(handle)


def stream_of(tensor: Tensor) -> sluice.Stream:
    """PyTorch's current stream on the tensor's device."""
    if tensor.is_cuda:
        ordinal = tensor.get_device()
        # torch.cuda.current_stream() would add a fifth to a small layer's host time.
        return _wrapped_stream(ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
    if not tensor.is_cpu:
        refuse("device", "cpu or cuda", tensor.device)
    return sluice.Context.host().create_stream()


def plan_of(kind: Any, spec: dict[str, object], like: Tensor) -> Any:
    """The plan of that class and spec, on the device of `like`."""
    key = (kind, like.get_device(), *spec.items())
    if (plan := _plans.get(key)) is None:
        plan = _plans[key] = kind(stream_of(like), **spec)
    return plan


def run(
    kind: Any, spec: dict[str, object], like: Tensor, *leading: object, **operands: Any
) -> None:
    """Executes such a plan on the current stream."""
    plan, stream = plan_of(kind, spec, like), stream_of(like)
    views = {
        name: borrow(value) if isinstance(value, Tensor) else value
        for name, value in operands.items()
        if value is not None
    }
    plan.execute(stream, *leading, **views)
    if like.is_cpu:
        stream.synchronize()  # Raises any fault.


def synchronize() -> None:
    """Waits for the GPUs, and raises any fault that a kernel met, such as a bad page id."""
    for ordinal in sorted(_used_gpus):
        sluice.Context.cuda(ordinal).synchronize()


def bucket(count: int) -> int:
    """The maximum to plan for. Few of them mean few plans, and small ones a small workspace."""
    return 16 if count <= 16 else max(256, 1 << (count - 1).bit_length())


def aligned(tensor: Tensor) -> Tensor:
    """The tensor or, unless its rows are dense and start on 16-byte boundaries, such a copy."""
    *strides, last = tensor.stride()
    step = 16 // tensor.element_size()
    if last == 1 and tensor.data_ptr() % 16 == 0 and all(s > 0 and s % step == 0 for s in strides):
        return tensor
    *leading, width = tensor.shape
    return tensor.new_empty(*leading, -(-width // step) * step)[..., :width].copy_(tensor)


def rows_of(tensor: Tensor, axes: int = 1) -> Tensor:
    """With all but the last `axes` axes as one."""
    return tensor.reshape(tensor.shape[:-axes].numel(), *tensor.shape[-axes:])


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def dense_rows(tensor: Tensor | None) -> Tensor | None:
    """Rows that are apart stay so, as in a slice of a page table."""
    if tensor is None or (tensor.dim() and tensor.stride(-1) == 1 and all(tensor.stride())):
        return tensor
    return tensor.contiguous()


@torch.library.custom_op("sluice::no_backward", mutates_args=())
def _no_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("sluice.torch is for inference: its operators have no backward pass")


@_no_backward.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    # torch.compile traces this along with the forward pass, so only running it may raise.
    gradient = next(each for each in gradients if each is not None and each.is_floating_point())
    return tuple(
        _no_backward(gradient, *form) if is_needed else None
        for form, is_needed in zip(ctx.forms, ctx.needs_input_grad, strict=False)
    )


def by_name(function: Callable[..., object], fake: Callable[..., Any]) -> Callable[..., Any]:
    """A fake for `function` that gets the arguments it names, even those that a call left out."""
    signature, names = inspect.signature(function), inspect.signature(fake).parameters

    def call(*arguments: object, **keywords: object) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return fake(**{name: value for name, value in bound.arguments.items() if name in names})

    return call


def up_to(function: Callable[..., object], last: str) -> Callable[..., object]:
    """The function without its arguments after `last`, for an operator that lacks them."""
    signature = inspect.signature(function)
    kept = list(signature.parameters.values())[: list(signature.parameters).index(last) + 1]

    def call(*arguments: object, **keywords: object) -> object:
        return function(*arguments, **keywords)

    vars(call)["__signature__"] = signature.replace(parameters=kept)
    return call


def _make_offset_static(view: Tensor) -> None:
    """Inductor takes 0 for the symbolic offset of a view that the graph makes, such as `pools[1]`.

    An input's own offset is one symbol, which it keeps.
    """
    offset = view.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _with_static_offsets(
    fake: Callable[..., object], function: Callable[..., object], mutates: tuple[str, ...]
) -> Callable[..., object]:
    signature = inspect.signature(function)

    def call(*arguments: object, **keywords: object) -> object:
        given = signature.bind(*arguments, **keywords).arguments
        for name in mutates:
            if given.get(name) is not None:
                _make_offset_static(given[name])
        return fake(*arguments, **keywords)

    return call


def operator(
    name: str, fake: Callable[..., object], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[..., object]], Any]:
    """Registers a function as torch.ops.sluice.NAME. `fake` only allocates its outputs."""

    def register(function: Callable[..., object]) -> Any:
        definition = torch.library.custom_op(f"sluice::{name}", function, mutates_args=mutates)
        definition.register_fake(_with_static_offsets(fake, function, mutates))
        if not mutates:
            definition.register_autograd(_backward, setup_context=_remember_inputs)
        return getattr(torch.ops.sluice, name).default

    return register
