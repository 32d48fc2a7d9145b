"""cuDNN and FlashAttention-2, through PyTorch, as peers of the decode and prefill suites.

They read contiguous keys, also beside our paged rows.
"""

from collections.abc import Callable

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


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    timed: dict[tuple[object, ...], dict[str, float]] = {}
    for row in rows:
        if row["format"] != "bf16" or row["case"] == "skewed":
            continue
        shape = tuple(
            row[key] for key in ("suite", "heads", "kv_heads", "head_dim", "batch", "context")
        )
        if shape not in timed:
            case = Case(row)
            timed[shape] = {peer: pytorch_us(case, peer) for peer in BACKENDS}
        row.setdefault("peers", {}).update(timed[shape])
        if row["suite"] == "prefill":
            row["target_us"] = 1.05 * row["peers"]["cudnn"] * (1.1 if "paged" in row["case"] else 1)
