"""The peers of the moe suite: PyTorch's grouped GEMM in bf16, and humming-kernels.

Each is timed on its two GEMMs alone, from routes that are already sorted. A layer built on them
also has to sort, gate and sum, as ours does in its time.
"""

import itertools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from humming.forward import humming_forward
from humming.tune import get_heuristics_config
from peer_humming import FORMATS, add_time, copy_parts, inputs_for, make_layer
from peer_timing import Row, require_near, rotation_count, time_us


class Case:
    """Routes as the benchmark draws them, with as many live experts, and both GEMMs' inputs."""

    def __init__(self, row: Row) -> None:
        self.experts, hidden, inner, self.top_k = map(int, row["case"].split("/"))
        self.tokens, live = row["m"], row["live"]
        draws = (
            torch.rand(self.tokens, self.experts).topk(self.top_k).indices for _ in range(9999)
        )
        ids = next(ids for ids in draws if ids.unique().numel() == live).flatten().cuda()
        ranks, order = ids.unique(return_inverse=True)[1], torch.randperm(self.experts).cuda()
        self.routes = [order[ranks + shift] for shift in range(0, self.experts - live + 1, live)]
        self.inputs = [
            torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
            for rows, k in ((self.tokens, hidden), (ids.numel(), inner))
        ]

    def time(self, enqueue: Callable[[int, int], object], copies: int) -> float:
        """`enqueue` is given which routes and which copy of the weights to use."""
        calls = list(itertools.product(range(len(self.routes)), range(copies)))

        def call(index: int) -> None:
            enqueue(*calls[index % len(calls)])

        call(0)
        return time_us(call, len(calls))


def random_banks(row: Row) -> list[torch.Tensor]:
    experts, hidden, inner, _ = map(int, row["case"].split("/"))
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def pytorch_us(case: Case, copies: list[list[torch.Tensor]]) -> float:
    ends = [ids.bincount(minlength=case.experts).cumsum(0).int() for ids in case.routes]
    inputs = case.inputs[0].repeat(case.top_k, 1), case.inputs[1]

    def enqueue(routes: int, copy: int) -> object:
        return [
            torch.nn.functional.grouped_mm(rows, bank.mT, offs=ends[routes])
            for rows, bank in zip(inputs, copies[copy], strict=True)
        ]

    return case.time(enqueue, len(copies))


class HummingGemm:
    """One GEMM of one case, with its own choice of kernel and with PDL."""

    def __init__(self, name: str, layer: Any, case: Case, index: int) -> None:
        self.layer, self.inputs = layer, case.inputs[index]
        self.given = inputs_for(name, self.inputs)
        slots = case.tokens * case.top_k
        self.top_k = slots // len(self.inputs)
        config = get_heuristics_config(layer.humming_config, slots, gemm_type="indexed")
        self.tuning = json.dumps(config | {"use_pdl": True})
        self.routes = [self.sort(ids, config["block_shape"][0]) for ids in case.routes]
        self.outputs = self.inputs.new_full((slots, layer.shape_n), torch.nan)

    @staticmethod
    def sort(ids: torch.Tensor, block: int) -> dict[str, torch.Tensor]:
        """Each expert's slots, in whole blocks that are filled up with a slot past the last."""
        slots, experts = [], []
        for expert in ids.unique().tolist():
            own = (ids == expert).nonzero().flatten()
            slots.append(torch.nn.functional.pad(own, (0, -len(own) % block), value=len(ids)))
            experts += [expert] * (len(slots[-1]) // block)
        return {
            "sorted_ids": torch.cat(slots).int(),
            "expert_ids": ids.new_tensor(experts).int(),
            "num_tokens_padded": ids.new_tensor(len(experts) * block).int(),
        }

    def enqueue(self, routes: int = 0, parts: dict[str, torch.Tensor] | None = None) -> None:
        humming_forward(
            self.layer.humming_config,
            outputs=self.outputs,
            locks=self.layer.locks,
            top_k=self.top_k,
            compute_config='{"gemm_type": "indexed"}',
            tuning_config=self.tuning,
            **self.given,
            **self.routes[routes],
            **(parts or dict(self.layer.named_parameters())),
        )


def add_humming(rows: list[Row], cases: dict[int, Case], banks: list[torch.Tensor]) -> None:
    names = {row["format"] for row in rows}
    layers = {name: [make_layer(name, bank) for bank in banks] for name in names}
    pairs = [
        [
            HummingGemm(row["format"], layers[row["format"]][index], cases[row["m"]], index)
            for index in (0, 1)
        ]
        for row in rows
    ]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(HummingGemm.enqueue, itertools.chain(*pairs)))
    for row, pair in zip(rows, pairs, strict=True):
        case = cases[row["m"]]
        for gemm, bank in zip(pair, banks, strict=True):
            expected = bank[case.routes[0][-1]].float() @ gemm.inputs[-1].float()
            require_near(gemm.outputs[-1], expected, f"humming, {row['case']}")
        add_time(row, humming_us(case, pair))


def humming_us(case: Case, pair: list[HummingGemm]) -> float:
    size = sum(part.nbytes for gemm in pair for part in gemm.layer.parameters())
    copies = [[copy_parts(gemm.layer) for gemm in pair] for _ in range(rotation_count(size))]

    def enqueue(routes: int, copy: int) -> None:
        for gemm, parts in zip(pair, copies[copy], strict=True):
            gemm.enqueue(routes, parts)

    return case.time(enqueue, len(copies))


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    for shape in {row["case"] for row in rows}:
        alike = [row for row in rows if row["case"] == shape]
        cases = {m: Case(row) for m, row in {row["m"]: row for row in alike}.items()}
        copies = [random_banks(alike[0])]
        while len(copies) < rotation_count(sum(bank.nbytes for bank in copies[0])):
            copies.append(random_banks(alike[0]))
        times = {m: pytorch_us(case, copies) for m, case in cases.items()}
        for row in alike:
            row["peers"]["torch-bf16"] = times[row["m"]]
        add_humming([row for row in alike if row["format"] in FORMATS], cases, copies[0])
