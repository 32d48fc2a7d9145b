"""FlashAttention-3, as the peer of prefill. It reads contiguous keys, even where ours are paged."""

import math

import torch
from fa3_fwd_interface import flash_attn_func
from peer_timing import Row, require_near, rotation_count, time_us

SOFT_CAP = 50.0


def prefill_us(row: Row) -> float:
    sizes = [
        (row["heads"], row["head_dim"]),
        (row["kv_heads"], row["head_dim"]),
        (row["kv_heads"], row.get("value_dim", row["head_dim"])),
    ]
    dtype = torch.float8_e4m3fn if row["format"] == "fp8" else torch.bfloat16
    cap = SOFT_CAP if row["format"] == "soft-cap" else 0.0
    copies = rotation_count(dtype.itemsize * row["m"] * sum(heads * dim for heads, dim in sizes))
    query, key, value = (
        torch.randn(
            copies, row["batch"], row["context"], *size, dtype=torch.bfloat16, device="cuda"
        ).to(dtype)
        for size in sizes
    )

    def attend(call: int) -> torch.Tensor:
        parts = (each[call % copies] for each in (query, key, value))
        return flash_attn_func(*parts, causal=True, softcap=cap)

    logits = key[0, 0, :, 0].float() @ query[0, 0, -1, 0].float() / row["head_dim"] ** 0.5
    expected = logits.softmax(0) @ value[0, 0, :, 0].float()
    require_near(attend(0)[0, -1, 0], expected, "flash-attention-3")
    return time_us(attend, copies)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    timed: dict[tuple[object, ...], float] = {}
    for row in rows:
        if row["format"] == "fp8-cache":
            continue
        shape = tuple(row[key] for key in ("format", "heads", "head_dim", "batch", "context"))
        if shape not in timed:
            timed[shape] = prefill_us(row)
        row.setdefault("peers", {})["flash-attention-3"] = timed[shape]
        share = (1 if row["format"] == "bf16" else 1.05) * (1.1 if "paged" in row["case"] else 1)
        row["target_us"] = min(share * timed[shape], row.get("target_us", math.inf))
