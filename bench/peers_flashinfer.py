"""FlashInfer as a peer of the decode suite. It reads pages too. Its planning is not timed."""

import itertools

import flashinfer
import torch
from peer_timing import Row
from peers_attention import PAGE_SIZE, Case


def starts(counts: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device="cuda")


def flashinfer_us(case: Case, workspace: torch.Tensor) -> float:
    heads = case.row["heads"], case.row["kv_heads"], case.row["head_dim"]
    tokens = starts(case.lengths)
    counts = [-(-length // PAGE_SIZE) for length in case.lengths]
    pages = torch.randperm(sum(counts), dtype=torch.int32, device="cuda")
    table = starts(counts), pages, (tokens.diff() - 1) % PAGE_SIZE + 1
    paged = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
    paged.plan(*table, *heads, PAGE_SIZE, q_data_type=torch.bfloat16)
    pools = case.caches.unflatten(2, (-1, PAGE_SIZE))
    rows = (pages.cpu()[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[: case.lengths[0]]
    return case.time(lambda i: paged.run(case.queries[i], tuple(pools[i])), rows, "flashinfer")


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
    for row in rows:
        if row["format"] == "bf16":
            row.setdefault("peers", {})["flashinfer"] = flashinfer_us(Case(row), workspace)
