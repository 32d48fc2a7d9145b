"""The peer of the linear suite that lives in Python: humming-kernels."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from humming.forward import humming_forward
from humming.tune import get_heuristics_config
from peer_humming import FORMATS, add_time, copy_parts, inputs_for, make_layer
from peer_timing import Row, require_near, rotation_count, time_us


class Humming:
    """One weight in humming-kernels, with its own choice of kernel for each row count."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.n, self.k = rows[0]["n"], rows[0]["k"]
        weight = torch.randn(self.n, self.k, dtype=torch.bfloat16, device="cuda")
        self.sample = weight[-64:].float()
        self.layer = make_layer(rows[0]["format"], weight)
        # Only the kernels that are timed are compiled, each with PDL as ours have.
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
        given = inputs_for(self.rows[0]["format"], self.random_input(self.rows[0]["m"]))
        self.layer(**given, tuning_config=self.tuning)

    def measure(self) -> None:
        count = rotation_count(sum(part.nbytes for part in self.layer.parameters()))
        copies = [copy_parts(self.layer) for _ in range(count)]
        for row in self.rows:
            add_time(row, self.gemm_us(row["m"], copies))

    def gemm_us(self, m: int, copies: list[dict[str, torch.Tensor]]) -> float:
        inputs = self.random_input(m)
        given = inputs_for(self.rows[0]["format"], inputs)
        outputs = torch.full((m, self.n), math.nan, dtype=torch.bfloat16, device="cuda")

        def enqueue(call: int) -> None:
            humming_forward(
                self.layer.humming_config,
                outputs=outputs,
                locks=self.layer.locks,
                tuning_config=self.tuning,
                **given,
                **copies[call % len(copies)],
            )

        enqueue(0)
        us = time_us(enqueue, len(copies))
        require_near(outputs[:, -64:], inputs.float() @ self.sample.T, f"humming, {m} rows")
        return us


def add_peers(rows: list[Row]) -> None:
    weights: dict[tuple[str, int, int], list[Row]] = {}
    for row in rows:
        config = FORMATS.get(row["format"])
        # Its quantiser does not take a last group that is short.
        if config and row["k"] % config["group_size"] == 0:
            weights.setdefault((row["format"], row["n"], row["k"]), []).append(row)
    peers = [Humming(alike) for alike in weights.values()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Humming.compile, peers))
    for peer in peers:
        peer.measure()
