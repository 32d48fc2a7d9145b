"""Contexts, streams, memory and graphs."""

import pickle
import weakref

import numpy as np
import pytest
from api_support import random, refused, sluice, torch

DType, ErrorCode = sluice.DType, sluice.ErrorCode


@pytest.fixture
def own_stream(stream):
    return stream.context().create_stream()


def read(stream, view):
    array = np.empty(view.shape, np.float32)
    stream.copy_blocking(array, view)
    return array.tolist()


def test_an_error_has_its_code_and_pickles():
    with pytest.raises(RuntimeError) as caught:
        sluice.Context.cuda(sluice.device_count())
    expected = ErrorCode.InvalidArgument if sluice.device_count() else ErrorCode.NoDriver
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, str(copy)) == (sluice.Error, expected, str(caught.value))


def test_handles_compare_by_what_they_name(stream, own_stream):
    context = stream.context()
    assert len({context, own_stream.context()}) == 1
    assert len({stream, own_stream, sluice.Stream.wrap(stream)}) == 2
    assert context.device() == stream.device() != "a device"


def test_fills_and_strided_copies_match_pytorch(stream, device):
    source, destination = random(5, 8, device=device), random(5, 16, device=device, seed=1)
    expected = destination.clone()
    expected[:, :8], expected[:, 8:12], expected[:, 12:14] = source, 0.3, 0
    stream.copy(destination[:, :8], source)
    stream.fill(destination[:, 8:12], 0.3)
    stream.fill_bytes(destination[:, 12:14], 0)
    assert torch.equal(destination, expected)
    with refused("destination: expected bf16[5, 8] like the source, got bf16[5, 16]"):
        stream.copy(destination, source)
    with refused("source: expected a DLPack tensor, got str"):
        stream.copy(destination, "source")
    strided = random(2, 3, 8, device=device)[..., :4]
    with refused("source: expected a contiguous view or a matrix"):
        stream.copy(strided.contiguous(), strided)


def test_pinned_memory_goes_both_ways(own_stream):
    up, down = (own_stream.context().allocate_pinned(DType.I32, [100]) for _ in range(2))
    np.from_dlpack(up.wait_for())[:] = range(100)
    buffer = own_stream.allocate(DType.I32, [100])
    own_stream.copy(buffer, up)
    own_stream.copy(down.view(), buffer)
    assert np.from_dlpack(down.wait_for()).tolist() == list(range(100))


def test_an_export_keeps_its_allocation(stream):
    pool = stream.context().create_memory_pool()
    view = stream.allocate(DType.F32, [1024], pool)
    stream.fill(view, 2)
    tensor = torch.from_dlpack(view)
    del view
    stream.context().synchronize()
    assert (tensor.sum().item(), pool.statistics().used_bytes) == (2048, 4096)
    del tensor
    for _ in range(2):
        stream.context().synchronize()
    pool.set_release_threshold(0)
    pool.trim()
    assert (pool.statistics().used_bytes, pool.statistics().reserved_bytes) == (0, 0)


def test_a_bare_pointer_is_wrapped_with_its_owner(stream, device):
    tensor = torch.zeros(4, device=device)
    alive = weakref.ref(tensor)
    view = stream.context().wrap_memory(tensor.data_ptr(), DType.F32, [2, 2], owner=tensor)
    del tensor
    stream.fill(view, 3)
    assert (read(stream, view), alive() is None) == ([[3, 3], [3, 3]], False)
    del view
    stream.synchronize()
    assert alive() is None


def test_events_order_and_time_streams(stream, own_stream):
    view = own_stream.allocate(DType.F32, [2])
    start = own_stream.record(timing=True)
    with sluice.ProfilerRange("fill"):
        own_stream.fill(view, 5)
    end = own_stream.record(timing=True)
    stream.wait(end)
    assert read(stream, view) == [5, 5]
    end.synchronize()
    assert end.is_done() and end.seconds_since(start) >= 0
    with refused("recorded with timing"):
        stream.record().seconds_since(start)


@pytest.mark.parametrize("mode", sluice.CaptureMode)
def test_a_capture_runs_only_when_launched(own_stream, mode):
    view = own_stream.allocate(DType.F32, [2])
    own_stream.fill(view, 1)
    graph = own_stream.capture(lambda: own_stream.fill(view, 2), mode=mode)
    assert read(own_stream, view) == [1, 1]
    graph.launch(own_stream)
    assert (read(own_stream, view), graph.kernel_nodes()) == ([2, 2], [])
    with refused("'absent'", ErrorCode.MissingKernel):
        graph.find_kernel("absent")


def test_a_failed_capture_leaves_the_stream_usable(own_stream):
    with pytest.raises(ZeroDivisionError):
        own_stream.capture(lambda: 1 / 0)
    with (
        refused("cannot be captured", ErrorCode.InvalidCapture),
        own_stream.begin_capture() as left,
    ):
        assert own_stream.is_capturing()
        own_stream.synchronize()
    with refused("already ended", ErrorCode.InvalidCapture):
        left.finish()
    with refused("expected work", ErrorCode.EmptyGraph):
        own_stream.capture(lambda: None)
    assert not own_stream.is_capturing()


def test_submit_runs_another_librarys_work(stream, device):
    tensor = torch.zeros(2, 2, device=device)
    stream.submit([tensor], lambda: tensor.add_(1))
    assert tensor.tolist() == [[1, 1], [1, 1]]


def test_only_a_stream_is_wrapped():
    with refused("stream: expected an object with __cuda_stream__"):
        sluice.Stream.wrap(0)


def test_properties_agree_with_pytorch(cuda):
    ours, theirs = cuda.properties(), torch.cuda.get_device_properties(0)
    assert (ours.name, ours.multiprocessors) == (theirs.name, theirs.multi_processor_count)
    assert ours.compute_capability == 10 * theirs.major + theirs.minor
    assert ours == sluice.device_properties(0) == pickle.loads(pickle.dumps(ours))
    assert 0 < cuda.free_memory_bytes() <= ours.memory_bytes
    assert float(sluice.driver_version()) >= 13


def test_streams_are_shared_with_pytorch(cuda):
    theirs, ours = torch.cuda.Stream(), cuda.create_stream(priority=-1)
    assert sluice.Stream.wrap(theirs).native_handle() == theirs.cuda_stream
    assert sluice.Stream.wrap(torch.cuda.default_stream()) == cuda.wrap_stream(0)
    lent = torch.cuda.ExternalStream(ours.native_handle())
    assert (sluice.Stream.wrap(lent), lent.priority, ours.priority()) == (ours, -1, -1)
    assert ours.__cuda_stream__() == (0, lent.cuda_stream)


def test_cupy_works_like_pytorch(cuda):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        stream, array = sluice.Stream.wrap(theirs), cupy.empty(4, cupy.float32)
        view = stream.allocate(DType.F32, [4])
        stream.fill(array, 3)
        stream.copy(view, array)
        assert (stream.native_handle(), cupy.from_dlpack(view).tolist()) == (theirs.ptr, [3] * 4)


def test_pytorchs_pinned_memory_is_pinned(cuda):
    stream = cuda.create_stream()
    view = stream.allocate(DType.F32, [2])
    stream.copy(view, torch.ones(2).pin_memory())
    assert read(stream, view) == [1, 1]
    with refused("source: expected device or pinned memory"):
        stream.copy(view, torch.ones(2))
