"""Prints the host's time for a call from Python, beside PyTorch's own. It needs a GPU."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import sluice
import torch

# Few enough that the driver's queue never fills.
CALLS = 200
ROUNDS = 51
SIZE = 256


def host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
        sluice.Context.cuda().synchronize()
    return 1e6 * statistics.median(times) / CALLS


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    stream = sluice.Stream.wrap(torch.cuda.current_stream())
    w = torch.randn(SIZE, SIZE, dtype=torch.bfloat16)
    plain = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=w)
    weight = sluice.pack(stream, sluice.quantize(plain, sluice.WeightFormat.NVFP4))
    plan = sluice.LinearPlan(stream, weight=weight.spec(), max_rows=1)
    x, y, w = w[:1].cuda(), w[:1].cuda(), w.cuda()
    own_x, own_y = (stream.allocate(sluice.DType.BF16, x.shape) for _ in range(2))
    borrow = sluice.TensorView.borrow

    def execute(x: torch.Tensor | sluice.TensorView, y: torch.Tensor | sluice.TensorView) -> None:
        plan.execute(stream, input=x, weight=weight, output=y)

    graph = stream.capture(partial(execute, x, y))
    calls: dict[str, Callable[[], object]] = {
        "execute, Sluice's allocations": partial(execute, own_x, own_y),
        "execute, tensors borrowed in each call": lambda: execute(borrow(x), borrow(y)),
        "execute, PyTorch's tensors": partial(execute, x, y),
        "Graph.launch": partial(graph.launch, stream),
        "TensorView(tensor)": partial(sluice.TensorView, x),
        "Stream.wrap": partial(sluice.Stream.wrap, torch.cuda.current_stream()),
        "torch.mm(out=)": partial(torch.mm, x, w, out=y),
        "torch.add(out=)": partial(torch.add, x, x, out=y),
    }
    print(stream.context().properties().name)
    for name, call in calls.items():
        print(f"{name:40}{host_us(call):6.2f} us")


if __name__ == "__main__":
    main()
