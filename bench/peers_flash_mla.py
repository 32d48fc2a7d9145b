"""FlashMLA's Hopper kernels, as the peer of the mla suite and of sparse attention.

Its scheduling is done once, and is not timed. The rows of an FP8 cache have its time in bf16, but
for sparse decode, which it does from the 656-byte cache.
"""

import flash_mla
import torch
from peer_timing import Row, require_near, rotation_count, time_us

PAGE_SIZE, LATENT, BOTH, KEPT = 64, 512, 576, 2048
SCALE = 192**-0.5


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def check(output: torch.Tensor, query: torch.Tensor, seen: torch.Tensor) -> None:
    """Of the first token."""
    weights = (query.flatten(0, -2)[0].float() @ seen.float().T * SCALE).softmax(0)
    require_near(output.flatten(0, -2)[0], weights @ seen[:, :LATENT].float(), "flash-mla")


def dense_us(heads: int, batch: int, keys: int) -> float:
    copies = rotation_count(batch * keys * BOTH * 2)
    pool = random(copies * batch * keys // PAGE_SIZE, PAGE_SIZE, 1, BOTH)
    tables = torch.randperm(len(pool), dtype=torch.int32, device="cuda").view(copies, batch, -1)
    queries = random(copies, batch, 1, heads, BOTH)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    schedule = flash_mla.get_mla_metadata()[0]

    def attend(call: int) -> torch.Tensor:
        operands = queries[call % copies], pool, tables[call % copies], lengths, LATENT, schedule
        return flash_mla.flash_mla_with_kvcache(*operands, softmax_scale=SCALE, use_legacy=True)[0]

    check(attend(0), queries[0], pool[tables[0, 0]].view(-1, BOTH))
    return time_us(attend, copies)


def in_blocks(pool: torch.Tensor) -> torch.Tensor:
    codes = pool[:, :LATENT].to(torch.float8_e4m3fn)
    parts = codes, torch.ones(len(pool), 4, device="cuda"), pool[:, LATENT:].contiguous()
    return torch.cat([each.view(torch.uint8) for each in parts], 1).view(-1, PAGE_SIZE, 1, 656)


def sparse_us(heads: int, tokens: int, context: int, decodes: bool, is_fp8: bool) -> float:
    copies = rotation_count(tokens * KEPT * (656 if is_fp8 else 2 * BOTH)) if decodes else 1
    stored = 64 if decodes else 1
    pool = random(stored * context, BOTH)
    lists = torch.randint(context // KEPT, (copies * tokens, KEPT), device="cuda")
    lists += torch.arange(0, context, context // KEPT, device="cuda")
    lists += torch.arange(len(lists), device="cuda")[:, None] % stored * context
    slots, queries = lists.int().view(copies, tokens, 1, KEPT), random(copies, tokens, heads, BOTH)
    blocks, schedule = in_blocks(pool), flash_mla.get_mla_metadata()[0]

    def attend(call: int) -> torch.Tensor:
        query, own = queries[call % copies], slots[call % copies]
        if not is_fp8:
            return flash_mla.flash_mla_sparse_fwd(
                query, pool[:, None], own, SCALE, use_legacy=True
            )[0]
        operands = query[:, None], blocks, None, None, LATENT, schedule
        return flash_mla.flash_mla_with_kvcache(
            *operands, softmax_scale=SCALE, indices=own, use_legacy=True
        )[0]

    check(attend(0), queries[0], pool[lists[0]])
    return time_us(attend, copies)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    for row in rows:
        if row["suite"] == "mla":
            us = dense_us(row["heads"], row["batch"], row["context"])
            row["target_us"] = (0.65 if row["batch"] == 1 else 0.95) * us
        elif row["case"].startswith("attention"):
            decodes = row["case"].endswith("decode")
            is_fp8 = decodes and row["format"] == "fp8-cache"
            us = row["target_us"] = sparse_us(
                row["heads"], row["m"], row["context"], decodes, is_fp8
            )
        else:
            continue
        row.setdefault("peers", {})["flash-mla"] = us
