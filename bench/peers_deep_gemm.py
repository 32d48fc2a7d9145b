"""DeepGEMM, as the peer of blockwise FP8 from 256 rows on, and of its MoE layer at 4096 tokens.

It takes only whole blocks, so sizes are rounded up to 128. Its groups all have the mean height,
which spares it the padding that drawn routes would need.
"""

import deep_gemm
import torch
from peer_timing import Row, random_codes, require_near, rotation_count, time_us

BLOCK = 128


def gemm_us(m: int, n: int, k: int, groups: int = 0) -> float:
    n, k = (-(-size // BLOCK) * BLOCK for size in (n, k))
    bank = (groups,) if groups else ()
    inputs = random_codes(m, k), torch.ones(k // BLOCK, m, device="cuda").T
    weights = [
        (random_codes(*bank, n, k), torch.ones(*bank, n // BLOCK, k // BLOCK, device="cuda"))
        for _ in range(rotation_count(max(groups, 1) * n * k))
    ]
    output = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device="cuda")
    ids = torch.arange(m, dtype=torch.int32, device="cuda") * groups // m

    def enqueue(call: int) -> None:
        weight = weights[call % len(weights)]
        if groups:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(inputs, weight, output, ids)
        else:
            deep_gemm.fp8_gemm_nt(inputs, weight, output)

    enqueue(0)
    expected = weights[0][0].view(-1, n, k)[-1].float() @ inputs[0][-1].float()
    require_near(output[-1], expected, "deep-gemm")
    return time_us(enqueue, len(weights))


def add_peers(rows: list[Row]) -> None:
    for row in rows:
        if row["format"] != "fp8-block":
            continue
        if row["suite"] == "linear" and row["m"] >= 256:
            row["peers"]["deep-gemm"] = gemm_us(row["m"], row["n"], row["k"])
        if row["suite"] == "moe" and row["m"] == 4096:
            experts, hidden, inner, top_k = map(int, row["case"].split("/"))
            shapes = (2 * inner, hidden), (hidden, inner)
            us = sum(gemm_us(row["m"] * top_k, n, k, experts) for n, k in shapes)
            row["peers"]["deep-gemm"], row["target_us"] = us, 1.3 * us
