"""Times a peer as bench/timing.cpp times our own plans."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Row = dict[str, Any]

ROTATION_BYTES = 400e6
GRAPH_US = 1500
REPLAYS = 7


def rotation_count(size_bytes: int) -> int:
    return max(2, math.ceil(ROTATION_BYTES / size_bytes))


def random_codes(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn)


def median_replay_us(enqueue: Callable[[int], object], calls: int, replays: int) -> float:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in range(calls):
            enqueue(call)
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1e3 * start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False)]
    time.sleep(2e-6 * sum(times))
    return float(statistics.median(times))


def time_us(enqueue: Callable[[int], object], copies: int) -> float:
    calls = copies * (1 + int(GRAPH_US / median_replay_us(enqueue, copies, 1)))
    return median_replay_us(enqueue, calls, REPLAYS) / calls


def require_near(actual: torch.Tensor, unquantized: torch.Tensor, case: str) -> None:
    """Four bits alone put about 0.1 between the two."""
    error = (actual - unquantized).norm() / unquantized.norm()
    if not error < 0.25:
        raise SystemExit(f"{case}: relative error {error:.2f}")
