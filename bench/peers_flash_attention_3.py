"""FlashAttention-3, as the peer of prefill with keys of 192 and values of 128."""

import torch
from fa3_fwd_interface import flash_attn_func
from peer_timing import Row, require_near, rotation_count, time_us


def prefill_us(row: Row) -> float:
    sizes = [
        (row["heads"], row["head_dim"]),
        (row["kv_heads"], row["head_dim"]),
        (row["kv_heads"], row["value_dim"]),
    ]
    copies = rotation_count(2 * row["m"] * sum(heads * dim for heads, dim in sizes))
    query, key, value = (
        torch.randn(
            copies, row["batch"], row["context"], *size, dtype=torch.bfloat16, device="cuda"
        )
        for size in sizes
    )

    def attend(call: int) -> torch.Tensor:
        return flash_attn_func(*(each[call % copies] for each in (query, key, value)), causal=True)

    logits = key[0, 0, :, 0].float() @ query[0, 0, -1, 0].float() / row["head_dim"] ** 0.5
    expected = logits.softmax(0) @ value[0, 0, :, 0].float()
    require_near(attend(0)[0, -1, 0], expected, "flash-attention-3")
    return time_us(attend, copies)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    for row in rows:
        if row["format"] == "192/128":
            us = prefill_us(row)
            row["peers"] = {"flash-attention-3": us}
            row["target_us"] = 1.05 * us * (1.1 if "paged" in row["case"] else 1)
