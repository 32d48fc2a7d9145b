"""The peers of the decode and prefill suites.

cuDNN and FlashAttention-2 run through PyTorch on contiguous keys, also beside our paged rows.
FlashInfer reads keys as we do, with its FlashAttention-3 kernels for prefill. Its planning on the
host is not timed.
"""

import itertools
from collections.abc import Callable

import flashinfer
import torch
from peer_timing import Row, require_near, rotation_count, time_us
from torch.nn.attention import SDPBackend, sdpa_kernel

PAGE_SIZE = 16
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash-attention-2": SDPBackend.FLASH_ATTENTION}


class Case:
    """Copies of queries [tokens, heads, D], and of keys and values [2, keys, KV heads, D]."""

    def __init__(self, row: Row) -> None:
        self.row, self.decodes = row, row["suite"] == "decode"
        is_skewed = row["case"] == "skewed"
        self.lengths = [row["context"] // (1 + is_skewed * rank) for rank in range(row["batch"])]
        pages = sum(-(-length // PAGE_SIZE) for length in self.lengths)
        shapes = [
            (row["m"], row["heads"], row["head_dim"]),
            (2, pages * PAGE_SIZE, row["kv_heads"], row["head_dim"]),
        ]
        copies = rotation_count(
            4 * torch.Size(shapes[0]).numel() + 2 * torch.Size(shapes[1]).numel()
        )
        self.queries, self.caches = (
            torch.randn(copies, *shape, dtype=torch.bfloat16, device="cuda") for shape in shapes
        )

    def time(self, attend: Callable[[int], torch.Tensor], rows: torch.Tensor, peer: str) -> float:
        """The first sequence's last query is checked against its keys, which are at `rows`."""
        last = 0 if self.decodes else len(rows) - 1
        keys, values = self.caches[0][:, rows, 0].float()
        weights = (keys @ self.queries[0, last, 0].float() / keys.shape[1] ** 0.5).softmax(0)
        actual = attend(0).reshape(self.queries[0].shape)[last, 0]
        require_near(actual, weights @ values, f"{peer}, {self.row['case']}")
        return time_us(lambda call: attend(call % len(self.queries)), len(self.queries))


def pytorch_us(case: Case, peer: str) -> float:
    batch, length = len(case.lengths), case.lengths[0]

    def attend(copy: int) -> torch.Tensor:
        parts = case.queries[copy], *case.caches[copy][:, : batch * length]
        return torch.nn.functional.scaled_dot_product_attention(
            *(part.unflatten(0, (batch, -1)).transpose(1, 2) for part in parts),
            is_causal=not case.decodes,
            enable_gqa=True,
        ).transpose(1, 2)

    with sdpa_kernel(BACKENDS[peer]):
        return case.time(attend, torch.arange(length), peer)


def starts(counts: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device="cuda")


def flashinfer_us(case: Case, workspace: torch.Tensor) -> float:
    heads = case.row["heads"], case.row["kv_heads"], case.row["head_dim"]
    tokens = starts(case.lengths)
    if not case.decodes and "paged" not in case.row["case"]:
        packed = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3")
        packed.plan(tokens, tokens, *heads, causal=True, q_data_type=torch.bfloat16)
        rows = torch.arange(case.lengths[0])
        return case.time(lambda i: packed.run(case.queries[i], *case.caches[i]), rows, "flashinfer")

    counts = [-(-length // PAGE_SIZE) for length in case.lengths]
    pages = torch.randperm(sum(counts), dtype=torch.int32, device="cuda")
    table = starts(counts), pages, (tokens.diff() - 1) % PAGE_SIZE + 1
    if case.decodes:
        paged = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        paged.plan(*table, *heads, PAGE_SIZE, q_data_type=torch.bfloat16)
    else:
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa3")
        paged.plan(tokens, *table, *heads, PAGE_SIZE, causal=True, q_data_type=torch.bfloat16)
    pools = case.caches.unflatten(2, (-1, PAGE_SIZE))
    rows = (pages.cpu()[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[: case.lengths[0]]
    return case.time(lambda i: paged.run(case.queries[i], tuple(pools[i])), rows, "flashinfer")


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
    timed: dict[tuple[object, ...], dict[str, float]] = {}
    for row in rows:
        if row["format"] != "bf16":
            continue
        shape = tuple(
            row[key] for key in ("suite", "heads", "kv_heads", "head_dim", "batch", "context")
        )
        case = Case(row)
        if shape not in timed:
            is_even = len(set(case.lengths)) == 1
            timed[shape] = {peer: pytorch_us(case, peer) for peer in BACKENDS if is_even}
        row["peers"] = timed[shape] | {"flashinfer": flashinfer_us(case, workspace)}
        if not case.decodes:
            row["target_us"] = 1.05 * row["peers"]["cudnn"] * (1.1 if "paged" in row["case"] else 1)
