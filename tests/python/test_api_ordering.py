"""Tensors that pass between libraries are in order, safe to drop, and cost no extra memory."""

import numpy as np
import pytest
from api_support import random, refused, sluice, torch

DType = sluice.DType
MIB = 1 << 20


def keep_busy(stream=None):
    """Gives a stream of Sluice's, or PyTorch's current one, about a tenth of a second of work."""
    theirs = torch.cuda.ExternalStream(stream.native_handle()) if stream else None
    with torch.cuda.stream(theirs):
        torch.cuda._sleep(200_000_000)


@pytest.fixture(params=["current", "side", "own"])
def any_stream(request, cuda):
    if request.param == "own":
        return cuda.create_stream()
    current = request.param == "current"
    return sluice.Stream.wrap(torch.cuda.current_stream() if current else torch.cuda.Stream())


def test_a_call_is_in_order_with_pytorchs_current_stream(any_stream):
    x, y = torch.zeros(1024, device="cuda"), torch.zeros(1024, device="cuda")
    x.fill_(0).sum().item()  # Loading a kernel would wait for the device.
    for view in (lambda tensor: tensor, sluice.TensorView):
        source, destination = view(x), view(y)
        for value in (1, 2):
            keep_busy()
            x.fill_(value)
            any_stream.copy(destination, source)
            assert not torch.cuda.current_stream().query()
            assert y.sum().item() == 1024 * value
            if any_stream.native_handle():
                keep_busy(any_stream)
            any_stream.fill(destination, 5)
            assert y.sum().item() == 1024 * 5


@pytest.mark.parametrize("home", ["current", "other", "foreign"])
def test_a_tensor_may_be_dropped_under_its_work(cuda, any_stream, home):
    other, own = torch.cuda.Stream(), cuda.create_stream()

    def allocate(value):
        if home == "foreign":
            view = own.allocate(DType.F32, [1 << 18])
            own.fill(view, value)
            return torch.from_dlpack(view)
        with torch.cuda.stream(other if home == "other" else None):
            return torch.full([1 << 18], value, dtype=torch.float32, device="cuda")

    result, source = torch.zeros(1 << 18, device="cuda"), allocate(1)
    torch.cuda.synchronize()
    keep_busy()
    any_stream.copy(result, source)
    del source
    later = [allocate(2) for _ in range(4)]
    torch.cuda.synchronize()
    assert (result.unique().tolist(), later[0][0].item()) == ([1], 2)


def peak_bytes(run):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    run()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved() - before


@pytest.mark.parametrize("view", [lambda tensor: tensor, sluice.TensorView])
def test_new_outputs_reuse_memory_while_the_host_runs_ahead(any_stream, view):
    plain = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=random(4096, 64))
    weight = sluice.pack(any_stream, plain)
    plan = sluice.LinearPlan(any_stream, weight=weight.spec(), max_rows=8192)
    x = random(8192, 64, device="cuda")

    def run():
        keep_busy()
        for _ in range(80):
            plan.execute(any_stream, input=x, weight=weight, output=view(x.new_empty(8192, 4096)))

    assert peak_bytes(run) <= 64 * MIB


def test_pytorchs_graph_reuses_its_own_memory_and_keeps_the_rest(cuda):
    graph, result = torch.cuda.CUDAGraph(), torch.zeros(16 * MIB, device="cuda")
    older = [torch.ones_like(result)]

    def capture():
        with torch.cuda.graph(graph):
            stream = sluice.Stream.wrap(torch.cuda.current_stream())
            x = older.pop()
            for _ in range(40):
                y = torch.empty_like(x)
                stream.copy(y, x)
                x = y
            stream.copy(result, x)

    assert peak_bytes(capture) <= (2 * 64 + 4) * MIB
    later = [torch.full_like(result, 2) for _ in range(3)]
    graph.replay()
    assert (result.unique().tolist(), later[0][0].item()) == ([1], 2)


def test_parameters_and_inference_tensors_are_taken(cuda):
    stream = sluice.Stream.wrap(torch.cuda.current_stream())
    with torch.inference_mode():
        output = torch.zeros(4, device="cuda")
    stream.copy(output, torch.nn.Parameter(torch.ones(4, device="cuda")))
    assert output.tolist() == [1] * 4


@pytest.mark.parametrize("consumer", ["default", "side", "per-thread"])
def test_an_export_waits_for_the_work_that_writes_it(cuda, consumer):
    stream = cuda.create_stream()
    view = stream.allocate(DType.F32, [1024])
    stream.fill(view, 0)
    torch.ones(1024, device="cuda").sum().item()
    graph, replayer = stream.capture(lambda: stream.fill(view, 2)), cuda.create_stream()
    theirs = {"side": torch.cuda.Stream(), "per-thread": torch.cuda.ExternalStream(2)}
    for value, writer, write in [
        (1, stream, lambda: stream.fill(view, 1)),
        (2, replayer, lambda: graph.launch(replayer)),
    ]:
        keep_busy(writer)
        write()
        with torch.cuda.stream(theirs.get(consumer)):
            given = view.__dlpack__(stream=2) if consumer == "per-thread" else view
            assert torch.from_dlpack(given).sum().item() == 1024 * value


def test_an_export_of_pinned_memory_waits_for_its_copy(cuda):
    stream, mailbox = cuda.create_stream(), cuda.allocate_pinned(DType.F32, [4])
    view = stream.allocate(DType.F32, [4])
    keep_busy(stream)
    stream.fill(view, 7)
    stream.copy(mailbox, view)
    assert np.from_dlpack(mailbox.view()).tolist() == [7] * 4


def test_an_export_is_not_reused_under_its_consumers_work(cuda):
    stream, pool = cuda.create_stream(), cuda.create_memory_pool()
    view = stream.allocate(DType.F32, [1024], pool)
    stream.fill(view, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(view)
        seen = tensor.clone()
        keep_busy()
        seen.copy_(tensor)
    del tensor, view
    stream.fill(stream.allocate(DType.F32, [1024], pool), 2)
    cuda.synchronize()
    assert seen.sum().item() == 1024


@pytest.mark.parametrize("view", [lambda array: array, sluice.TensorView])
def test_an_import_waits_for_cupy(cuda, view):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    stream, seen = cuda.create_stream(), np.zeros(4, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        array = cupy.zeros(4, cupy.float32)
        array += 1
        keep_busy(sluice.Stream.wrap(theirs))
        array += 1
        stream.copy_blocking(seen, view(array))
    assert seen.tolist() == [2] * 4


def test_a_fault_is_raised_after_pytorch_has_waited(stream, device):
    logits = torch.full([1, 8], -torch.inf, device=device)
    tokens = torch.ones(1, dtype=torch.int32, device=device)
    for polls in (False, True):
        plan = sluice.SamplePlan(stream, vocabulary=8, logits=DType.F32, poll_faults=polls)
        plan.execute(stream, logits=logits, tokens=tokens)
        assert tokens.item() == 0
        if not polls:
            with refused("SamplePlan met the fault NoDistribution", sluice.ErrorCode.PlanFault):
                plan.execute(stream, logits=logits, tokens=tokens)
        stream.synchronize()
        assert plan.status().take_blocking() == [sluice.Fault.NoDistribution]


def test_a_fault_in_pytorchs_graph_is_raised(cuda):
    stream = sluice.Stream.wrap(torch.cuda.current_stream())
    plan, graph = sluice.SelectRowsPlan(stream, dtype=DType.I32), torch.cuda.CUDAGraph()
    rows, output = (torch.ones(1, dtype=torch.int32, device="cuda") for _ in range(2))
    with torch.cuda.graph(graph):
        side = sluice.Stream.wrap(torch.cuda.current_stream())
        plan.execute(side, input=rows, indices=rows, output=output)
    graph.replay()
    with refused("SelectRowsPlan met the fault RowIndex", sluice.ErrorCode.PlanFault):
        stream.synchronize()
