"""Adds the peers that live in Python to a file that `sluice bench --json` wrote.

Run it on the same card, straight after the benchmark. It needs torch and humming-kernels.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from humming.forward import humming_forward
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

Row = dict[str, Any]

# The method of bench/timing.cpp.
ROTATION_BYTES = 400e6
GRAPH_US = 1500
REPLAYS = 7

HUMMING_FORMATS: dict[str, dict[str, Any]] = {
    "nvfp4": {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
}


def median_replay_us(enqueue: Callable[[int], None], calls: int, replays: int) -> float:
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


def time_us(enqueue: Callable[[int], None], copies: int) -> float:
    calls = copies * (1 + int(GRAPH_US / median_replay_us(enqueue, copies, 1)))
    return median_replay_us(enqueue, calls, REPLAYS) / calls


class Humming:
    """One weight in humming-kernels, with its own choice of kernel for each row count."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.n, self.k = rows[0]["n"], rows[0]["k"]
        weight = torch.randn(self.n, self.k, dtype=torch.bfloat16, device="cuda")
        self.sample = weight[-64:].float()
        self.layer = HummingLayer(
            self.n,
            self.k,
            dict(HUMMING_FORMATS[rows[0]["format"]]),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        ).cuda()
        self.layer.load_from_unquantized(weight)
        self.layer.transform()
        # Only the kernels that are timed are compiled, each with dependent launch as ours have.
        self.tuning = json.dumps(
            [
                [above, most, config | {"use_pdl": True}]
                for above, most, config in get_heuristics_config(self.layer.humming_config)
                if any(above < row["m"] <= most for row in rows)
            ]
        )

    def random_input(self, m: int) -> torch.Tensor:
        return torch.randn(m, self.k, dtype=torch.bfloat16, device="cuda")

    def compile(self) -> None:
        self.layer(self.random_input(self.rows[0]["m"]), tuning_config=self.tuning)

    def measure(self) -> None:
        parts = dict(self.layer.named_parameters())
        count = max(2, math.ceil(ROTATION_BYTES / sum(part.nbytes for part in parts.values())))
        copies = [{name: part.clone() for name, part in parts.items()} for _ in range(count)]
        for row in self.rows:
            row.setdefault("peers", {})["humming"] = self.product_us(row["m"], copies)

    def product_us(self, m: int, copies: list[dict[str, torch.Tensor]]) -> float:
        inputs = self.random_input(m)
        outputs = torch.full((m, self.n), math.nan, dtype=torch.bfloat16, device="cuda")

        def enqueue(call: int) -> None:
            humming_forward(
                self.layer.humming_config,
                inputs=inputs,
                outputs=outputs,
                locks=self.layer.locks,
                tuning_config=self.tuning,
                **copies[call % len(copies)],
            )

        enqueue(0)
        us = time_us(enqueue, len(copies))
        # Four bits alone put about 0.1 between its output and the unquantised weight's.
        expected = inputs.float() @ self.sample.T
        error = (outputs[:, -64:] - expected).norm() / expected.norm()
        if not error < 0.25:
            raise SystemExit(f"humming: relative error {error:.2f} at {m} x {self.n} x {self.k}")
        return us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="read and rewritten")
    path = parser.parse_args().file
    results = json.loads(path.read_bytes())
    if results["device"] != torch.cuda.get_device_name():
        raise SystemExit(f"{path} is from an {results['device']}, not from this card")

    weights: dict[tuple[str, int, int], list[Row]] = {}
    for row in results["rows"]:
        config = HUMMING_FORMATS.get(row["format"]) if row["suite"] == "linear" else None
        # Its quantiser does not take a last group that is short.
        if config and row["k"] % config["group_size"] == 0:
            weights.setdefault((row["format"], row["n"], row["k"]), []).append(row)
    peers = [Humming(rows) for rows in weights.values()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Humming.compile, peers))
    for peer in peers:
        peer.measure()
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
