"""Modules whose weights exist only packed, and which save, copy and move them unpacked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sluice
import torch
from torch import Tensor, nn

from ._layout import FP8_FORMATS, W4A8_FORMATS, layout_text, parse_layout
from ._matrix import PLAIN_DTYPES, Matrix, plain_format
from ._runtime import describe, refuse, stream_of
from ._state import PART_NAMES, matrix_from_state, state_of

# Pickled as a tensor: it takes the device that torch.load maps to, and shows that data has arrived.
_MARK = 0x51CE


@dataclass
class Contents:
    """What a buffer of packed bytes holds: a weight, or a bank of them."""

    layout: str
    is_gated: bool
    # For each weight its matrices. Codes are meta tensors, and other parts are on the CPU.
    outlines: list[list[Matrix]]


def _outline(matrix: Matrix) -> Matrix:
    def kept(part: Tensor) -> Tensor:
        return part.to("meta" if part is matrix.codes else "cpu", copy=True).contiguous()

    return matrix.map(kept)


class PackedModule(nn.Module):
    """Packed bytes are buffers, so that tracing sees them, but never part of what is saved."""

    # It stands for a module whose plain weight is [K, N], and has that in state dicts too.
    is_conv1d = False
    # A row's output has the same bits in any batch.
    batch_invariant = False
    # Its 4-bit weights multiply inputs that are rounded to FP8.
    fp8_inputs = False
    # So do its FP8 weights.
    w8a8 = False

    def __init__(self, dtype: torch.dtype, batch_invariant: bool = False) -> None:
        super().__init__()
        plain_format(dtype)
        self.dtype, self.batch_invariant = dtype, batch_invariant
        self._contents: dict[str, Contents] = {}

    @property
    def device(self) -> torch.device:
        return getattr(self, next(iter(self._contents))).device

    def _fp8_input_formats(self) -> tuple[str, ...]:
        return W4A8_FORMATS * self.fp8_inputs + FP8_FORMATS * self.w8a8

    def _prefix(self, buffer: str, index: int, part: int) -> str:
        """Of that matrix's keys in the state dict."""
        raise NotImplementedError

    def _biases(self) -> dict[str, Tensor]:
        """Keys of the state dict for what is not a parameter, and the memory of each."""
        return {}

    def _pack(
        self,
        buffer: str,
        weights: Sequence[Sequence[Matrix]],
        device: torch.device | str,
        *,
        is_bank: bool = False,
        is_gated: bool = False,
    ) -> None:
        text = layout_text(weights, self.dtype, is_bank, is_gated, self._fp8_input_formats())
        contents = Contents(text, is_gated, [[] for _ in weights])
        self._fill(buffer, contents, torch.empty(0, device=device).device, weights.__getitem__)

    def _fill(
        self,
        buffer: str,
        contents: Contents,
        device: torch.device,
        weight_at: Callable[[int], Sequence[Matrix]],
    ) -> None:
        """Replaces the buffer only once all is packed, a weight at a time."""
        size = parse_layout(contents.layout).size_bytes(device)
        packed = torch.zeros(size, dtype=torch.uint8, device=device)
        for index in range(len(contents.outlines)):
            _write(packed, contents, index, weight_at(index))
        self._contents[buffer] = contents
        self.register_buffer(buffer, packed, persistent=False)

    def _overwrite(self, buffer: str, index: int, matrices: Sequence[Matrix]) -> None:
        _write(getattr(self, buffer), self._contents[buffer], index, matrices)

    def _require_like(self, buffer: str, index: int, matrices: Sequence[Matrix], name: str) -> None:
        """Refuses, while nothing is yet overwritten, matrices that cannot replace that weight."""
        contents = self._contents[buffer]
        layout = parse_layout(contents.layout)

        def text(format: str, n: int, k: int, group_size: int) -> str:
            return f"{format}[{n}, {k}]" + f" in groups of {min(group_size, k)}" * bool(group_size)

        def texts(parts: Sequence[Matrix]) -> str:
            if layout.matrices:
                return " and ".join(text(x.format, *x.shape, x.group_size) for x in parts)
            n = sum(x.shape[0] for x in parts)  # A lone weight may be cut anywhere.
            return " and ".join({text(x.format, n, x.shape[1], x.group_size) for x in parts})

        if (got := texts(matrices)) != (expected := texts(contents.outlines[index])):
            refuse(name, expected, got)
        if not layout.act_order and any(each.group_index is not None for each in matrices):
            refuse(name, f"{expected} with no act-order", "a group_index")

    def _unpack(self, buffer: str, index: int) -> list[Matrix]:
        """New tensors on the module's device."""
        packed, contents = getattr(self, buffer), self._contents[buffer]
        matrices = [
            replace(each, codes=torch.zeros_like(each.codes, device=packed.device)).map(
                lambda part: part.to(packed.device, copy=part.is_cpu)
            )
            for each in contents.outlines[index]
        ]
        if not packed.is_meta:
            _call(sluice.unpack, packed, contents, index, matrices)
        return matrices

    def _weights(self) -> Iterator[tuple[str, int]]:
        for buffer, contents in self._contents.items():
            for index in range(len(contents.outlines)):
                yield buffer, index

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedModule":
        probe = fn(torch.empty(1, dtype=self.dtype, device=self.device))
        plain_format(probe.dtype)
        for buffer in list(self._contents):
            self._move(buffer, probe.device, probe.dtype)
        self.dtype = probe.dtype
        packed = {buffer: self._buffers.pop(buffer) for buffer in self._contents}
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(packed)

    def _move(self, buffer: str, device: torch.device, dtype: torch.dtype) -> None:
        old, source = self._contents[buffer], getattr(self, buffer).device
        is_bank = parse_layout(old.layout).matrices > 0
        text = layout_text(old.outlines, dtype, is_bank, old.is_gated, self._fp8_input_formats())
        if (text, device) == (old.layout, source):
            return

        def weight_at(index: int) -> list[Matrix]:
            if source.type != "meta":
                return self._unpack(buffer, index)
            blank = old.outlines[index]  # For to_empty().
            return [replace(x, codes=torch.zeros_like(x.codes, device=device)) for x in blank]

        self._fill(buffer, Contents(text, old.is_gated, list(old.outlines)), device, weight_at)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        where = "meta" if self.device.type == "meta" else "cpu"
        for buffer, index in self._weights():
            for part, matrix in enumerate(self._unpack(buffer, index)):
                if self.is_conv1d and matrix.scales is None:
                    matrix = Matrix.plain(matrix.codes.T)
                for name, tensor in state_of(matrix.to(where)).items():
                    destination[prefix + self._prefix(buffer, index, part) + name] = tensor
        for name, bias in self._biases().items():
            destination[prefix + name] = bias.to(where, copy=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        others = dict(state)
        loaded: dict[tuple[str, int], list[Matrix]] = {}
        try:
            for buffer, index in self._weights():
                matrices = []
                outlines = self._contents[buffer].outlines[index]
                for part, like in enumerate(outlines):
                    start = prefix + self._prefix(buffer, index, part)
                    own = {x: others.pop(start + x) for x in PART_NAMES if start + x in others}
                    if own:
                        matrices.append(self._read_matrix(own, like, start))
                    else:
                        missing.extend(start + name for name in state_of(like))
                if matrices:
                    # Those that the dict lacks stay as they are.
                    is_whole = len(matrices) == len(outlines)
                    if not is_whole:
                        refuse(start + "weight", "all the matrices that are packed as one", "some")
                    self._require_like(buffer, index, matrices, start + "weight")
                    loaded[buffer, index] = matrices
            given = state.get(prefix + "bias")
            own = self._parameters.get("bias")
            if given is not None and own is not None and given.shape != own.shape:
                refuse(prefix + "bias", list(own.shape), describe(given))
            biases = []
            for name, bias in self._biases().items():
                if (given := others.pop(prefix + name, None)) is None:
                    missing.append(prefix + name)
                elif given.shape != bias.shape:
                    refuse(prefix + name, list(bias.shape), describe(given))
                else:
                    biases.append((bias, given))
            for (buffer, index), matrices in loaded.items():
                self._overwrite(buffer, index, matrices)
            for bias, given in biases:
                bias.copy_(given.detach())
        except sluice.Error as error:
            errors.append(str(error))
            return
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)

    def _read_matrix(self, state: dict[str, Tensor], like: Matrix, prefix: str) -> Matrix:
        if self.is_conv1d and state.keys() == {"weight"}:
            state = {"weight": state["weight"].t()}
        try:
            return matrix_from_state(state, like, self.device)
        except KeyError as error:
            refuse(prefix + "weight", f"{like.format} with {error.args[0]}", ", ".join(state))
        except sluice.Error as error:
            error.args = (f"{prefix}{error}",)
            raise

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state["_buffers"] = {k: v for k, v in self._buffers.items() if k not in self._contents}

        def fields(buffer: str, index: int) -> list[dict[str, object]]:
            matrices = self._contents[buffer].outlines[index]
            if self.device.type != "meta":
                matrices = [each.to("cpu") for each in self._unpack(buffer, index)]
            return [vars(each.as_bytes()) for each in matrices]

        state["_contents"] = {
            buffer: {
                "is_bank": parse_layout(contents.layout).matrices > 0,
                "is_gated": contents.is_gated,
                "weights": [fields(buffer, index) for index in range(len(contents.outlines))],
            }
            for buffer, contents in self._contents.items()
        }
        state["mark"] = torch.tensor(_MARK, device=self.device)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        mark, stored = state.pop("mark"), state["_contents"]
        if not mark.is_meta and mark != _MARK:
            refuse("file", "torch.save's zip format", "its legacy one, which reads data too late")
        super().__setstate__(state | {"_contents": {}, "_buffers": dict(state["_buffers"])})
        for buffer, each in stored.items():
            weights = [
                [Matrix(**fields).checked() for fields in parts] for parts in each["weights"]
            ]
            self._pack(
                buffer, weights, mark.device, is_bank=each["is_bank"], is_gated=each["is_gated"]
            )


def use_fp8_inputs_(model: nn.Module, enabled: bool = True, *, w8a8: bool = False) -> list[str]:
    """W4A8: Sluice's layers with 4-bit weights then round each row of their input to FP8.

    With `w8a8`, so do those in fp8 and fp8-block. It repacks the weights, so capture and compile
    afterwards. Returns the names of the layers that now take FP8 rows.
    """
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, PackedModule):
            continue
        module.fp8_inputs, module.w8a8 = enabled, enabled and w8a8
        for buffer in list(module._contents):
            module._move(buffer, module.device, module.dtype)
        if any(parse_layout(each.layout).fp8_inputs for each in module._contents.values()):
            names.append(name)
    return names


def _call(
    function: Callable[..., None],
    packed: Tensor,
    contents: Contents,
    index: int,
    matrices: list[Matrix],
) -> None:
    """repack() or unpack(), of a weight or of one matrix of a bank."""
    layout = parse_layout(contents.layout)
    place = (layout.wrap(packed), index) if layout.matrices else (layout.wrap(packed),)
    function(stream_of(packed), *place, [each.view() for each in matrices])


def _write(packed: Tensor, contents: Contents, index: int, matrices: Sequence[Matrix]) -> None:
    layout = parse_layout(contents.layout)
    if layout.format in PLAIN_DTYPES:
        matrices = [
            Matrix.plain(x.codes.to(layout.activation)) if x.format in PLAIN_DTYPES else x
            for x in matrices
        ]
    if not packed.is_meta:
        # PyTorch uploads them, so that its allocator can reuse the memory.
        _call(sluice.repack, packed, contents, index, [x.to(packed.device) for x in matrices])
    contents.outlines[index] = [_outline(each) for each in matrices]


def as_matrix(weight: Tensor | Matrix | sluice.MatrixView) -> Matrix:
    if isinstance(weight, Matrix):
        return weight.checked()
    if isinstance(weight, sluice.MatrixView):
        return Matrix.from_view(weight)
    if not isinstance(weight, Tensor):
        refuse("weight", "a tensor or a Matrix", type(weight).__name__)
    return Matrix.plain(weight)


def default_dtype(matrix: Matrix) -> torch.dtype:
    return PLAIN_DTYPES.get(matrix.format, torch.bfloat16)
