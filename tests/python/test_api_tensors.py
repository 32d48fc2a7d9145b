"""DLPack, in both directions."""

import gc
import weakref

import numpy as np
import pytest
from api_support import fp4_values, random, refused, sluice, torch

DType = sluice.DType
TYPES = {
    DType.BF16: torch.bfloat16,
    DType.F16: torch.float16,
    DType.F32: torch.float32,
    DType.F64: torch.float64,
    DType.E4M3: torch.float8_e4m3fn,
    DType.E5M2: torch.float8_e5m2,
    DType.E8M0: torch.float8_e8m0fnu,
    DType.E2M1: torch.float4_e2m1fn_x2,
    DType.Bool: torch.bool,
    DType.U8: torch.uint8,
    DType.I8: torch.int8,
    DType.U16: torch.uint16,
    DType.I16: torch.int16,
    DType.U32: torch.uint32,
    DType.I32: torch.int32,
    DType.U64: torch.uint64,
    DType.I64: torch.int64,
}


class Producer:
    """Has only the Python protocol, and notes the stream that it was given."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream, max_version):
        self.stream = stream
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)


class LegacyProducer(Producer):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream, max_version=None)


WAYS_IN = {
    "exchange": lambda tensor: tensor,
    "protocol": Producer,
    "legacy protocol": LegacyProducer,
    "capsule": lambda tensor: tensor.__dlpack__(max_version=(1, 0)),
    "legacy capsule": lambda tensor: tensor.__dlpack__(),
}


def layout(tensor):
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_type_goes_in_and_out_with_no_copy(device, way):
    for dtype in DType:
        tensor = torch.zeros(6, 64, dtype=torch.uint8, device=device).view(TYPES[dtype])[1::2, 2:6]
        view = sluice.TensorView(WAYS_IN[way](tensor))
        packing = 2 if dtype == DType.E2M1 else 1
        assert (view.data, view.dtype) == (tensor.data_ptr(), dtype)
        assert (view.shape, view.strides) == ((3, 4 * packing), (tensor.stride(0) * packing, 1))
        assert view.device == (sluice.Device.host() if device == "cpu" else sluice.Device.cuda(0))
        assert layout(torch.from_dlpack(view)) == layout(tensor)
        assert layout(torch.from_dlpack(view.__dlpack__())) == layout(tensor)


def test_a_producer_is_told_which_stream_must_wait(stream, device):
    producer, own = Producer(torch.zeros(4, device=device)), stream.context().create_stream()
    for use, expected in [
        (lambda: own.fill(producer, 1), own.native_handle()),
        (lambda: sluice.TensorView(producer), 1),
        (lambda: sluice.TensorView.borrow(producer), -1),
        (lambda: own.capture(lambda: own.fill(producer, 1)), -1),
    ]:
        use()
        assert producer.stream == (None if device == "cpu" else expected)


def test_a_view_that_hides_its_sign_is_refused(stream, device):
    x = random(4, dtype=torch.float32, device=device)
    imaginary = torch.complex(x, x).conj().imag
    for hidden in (torch._neg_view(x), imaginary):
        for take in (sluice.TensorView, sluice.TensorView.borrow, lambda t: stream.fill(t, 1)):
            with refused("got a view that negates them; call resolve_neg()"):
                take(hidden)
        assert torch.equal(torch.from_dlpack(sluice.TensorView(hidden.resolve_neg())), -x)


def test_a_tensor_with_no_values_of_its_own_is_refused(device):
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, device=device)
    for hollow in (fake, torch._efficientzerotensor(4, device=device)):
        with refused("tensor: expected"):
            sluice.TensorView(hollow)
    with refused("tensor: expected"):
        torch.vmap(sluice.TensorView)(torch.ones(2, 4, device=device))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 2, 1, 2, 1, 2)])
def test_odd_shapes_survive(device, shape):
    tensor = random(*shape, device=device)
    assert torch.equal(torch.from_dlpack(sluice.TensorView(tensor)), tensor)


def test_a_parameter_needs_no_detach():
    parameter = torch.nn.Parameter(torch.zeros(4))
    assert sluice.TensorView(parameter).data == parameter.data_ptr()


def test_odd_fp4_is_exported_in_single_elements():
    view = sluice.TensorView(np.zeros((2, 4), np.uint8)).reinterpret(DType.E2M1, (2, 8))
    again = sluice.TensorView(view.slice(1, 2, 5).__dlpack__(max_version=(1, 1)))
    assert (again.data, again.shape, again.strides) == (view.data + 1, (2, 3), (8, 1))


def test_numbers_agree_with_pytorch():
    every_byte = torch.arange(256, dtype=torch.uint8)
    for dtype in (DType.E4M3, DType.E5M2, DType.E8M0):
        elements = every_byte.view(TYPES[dtype])
        values = torch.from_dlpack(sluice.decode(elements))
        torch.testing.assert_close(values, elements.double(), rtol=0, atol=0, equal_nan=True)
    pairs = every_byte.view(TYPES[DType.E2M1])
    assert torch.equal(torch.from_dlpack(sluice.decode(pairs)), fp4_values(every_byte))

    values = random(8, 32, dtype=torch.float32)
    for dtype in (DType.BF16, DType.F16, DType.E4M3):
        rounded = torch.from_dlpack(sluice.encode(dtype, values.double()))
        assert torch.equal(rounded.float(), values.to(TYPES[dtype]).float())
    with refused("values: expected f64, got f32[8, 32]"):
        sluice.encode(DType.BF16, values)
    with refused("elements: expected a contiguous tensor"):
        sluice.decode(values.T)


@pytest.mark.parametrize("way", [lambda array: array, Producer, LegacyProducer])
def test_memory_lives_as_long_as_its_last_view_or_export(way):
    array = np.arange(8.0)
    alive = weakref.ref(array)
    part = sluice.TensorView(way(array)).slice(0, 2, 4)
    unused, exported = part.__dlpack__(), np.from_dlpack(part)
    del array, part
    assert exported.tolist() == [2, 3]
    del exported
    assert alive() is not None
    del unused
    assert alive() is None


def test_a_refused_tensor_is_released():
    array = np.zeros(4, np.complex64)
    alive = weakref.ref(array)
    with refused("tensor: expected a type that DType has"):
        sluice.TensorView(array)
    del array
    gc.collect()
    assert alive() is None


def test_a_graph_keeps_an_operand_unless_it_was_borrowed():
    stream = sluice.Context.host().create_stream()
    for make_view, kept in [(sluice.TensorView, True), (sluice.TensorView.borrow, False)]:
        array = np.zeros(4)
        alive = weakref.ref(array)
        with stream.begin_capture() as capture:
            stream.fill(make_view(array), 1)
            graph = capture.finish()
        del array
        assert (alive() is not None) == kept
        del graph
        assert alive() is None


def test_read_only_memory_stays_read_only():
    array = np.zeros(4)
    array.flags.writeable = False
    view = sluice.TensorView(array)
    with refused("destination: expected writable memory"):
        sluice.Context.host().create_stream().fill(array, 1)
    assert not np.from_dlpack(view).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()


def test_an_export_never_copies():
    view = sluice.TensorView(np.zeros(4))
    for request in ({"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError, match="no copy"):
            view.__dlpack__(**request)


def test_what_cannot_be_viewed_is_refused():
    used = np.zeros(4).__dlpack__()
    sluice.TensorView(used)
    pairs = torch.zeros(4, 4, dtype=torch.uint8).view(TYPES[DType.E2M1])
    for tensor, text in [
        ([1.0], "a DLPack tensor, got list"),
        (used, "an unused DLPack capsule"),
        (np.zeros([1] * 7), "at most 6 axes, got 7"),
        (pairs.T, "consecutive FP4 pairs"),
        (np.array(["text"]), "a tensor that exports itself, got ndarray"),
        (torch.zeros(4, device="meta"), "a tensor that exports itself, got torch.Tensor"),
        (torch.eye(4).to_sparse(), "a tensor that exports itself"),
    ]:
        with refused(f"tensor: expected {text}"):
            sluice.TensorView(tensor)
    with refused("tensor: expected an object that keeps its memory"):
        sluice.TensorView.borrow(np.zeros(4).__dlpack__())


def test_views_slice_and_reinterpret():
    array = np.arange(12, dtype=np.int32).reshape(3, 4)
    view = sluice.TensorView(array)
    assert repr(view) == "<TensorView i32[3, 4] on host>"
    assert (view.rank(), view.size(), view.size_bytes()) == (2, 12, 48)
    assert np.array_equal(np.from_dlpack(view.slice(1, 1, 3)), array[:, 1:3])
    assert np.array_equal(np.from_dlpack(view.reshape([12])), array.ravel())
    assert np.from_dlpack(view.reinterpret(DType.U8, [48])).tobytes() == array.tobytes()
    with refused("shape: expected at most 6 axes"):
        view.reshape([1] * 6 + [12])
