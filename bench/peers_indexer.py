"""The peers of the indexer: DeepGEMM's scores, and PyTorch's top-k.

DeepGEMM's prefill reads contiguous keys. Its scheduling of decode is done once, and is not timed.
"""

import deep_gemm
import torch
from peer_timing import Row, random_codes, require_near, rotation_count, time_us

PAGE_SIZE, DIM, KEPT = 64, 128, 2048


def scores_us(row: Row) -> float:
    tokens, batch, context = row["m"], row["batch"], row["context"]
    copies = rotation_count(batch * context * (DIM + 4) + 4 * tokens * context)
    query = random_codes(tokens, row["heads"], DIM)
    weights = torch.randn(tokens, row["heads"], device="cuda")
    keys = random_codes(copies, batch * context, DIM)
    scales = torch.ones(copies, batch * context, device="cuda")

    if tokens > batch:
        ends = torch.arange(context - tokens + 1, context + 1, dtype=torch.int32, device="cuda")
        starts, seen = torch.zeros_like(ends), keys[0].float()

        def score(call: int) -> torch.Tensor:
            cache = keys[call % copies], scales[call % copies]
            return deep_gemm.fp8_mqa_logits(query, cache, weights, starts, ends)
    else:
        pages = batch * context // PAGE_SIZE
        parts = [each.view(torch.uint8).view(copies, pages, -1) for each in (keys, scales)]
        pools = torch.cat(parts, 2).view(copies, pages, PAGE_SIZE, 1, DIM + 4)
        table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)
        lengths = torch.full((batch, 1), context, dtype=torch.int32, device="cuda")
        schedule = deep_gemm.get_paged_mqa_logits_metadata(
            lengths, PAGE_SIZE, deep_gemm.get_num_sms()
        )
        seen = keys[0].float().view(pages, PAGE_SIZE, DIM)[table[-1]].view(-1, DIM)

        def score(call: int) -> torch.Tensor:
            return deep_gemm.fp8_paged_mqa_logits(
                query[:, None], pools[call % copies], weights, lengths, table, schedule, context
            )

    require_near(score(0)[-1], weights[-1] @ (query[-1].float() @ seen.T).relu(), "deep-gemm")
    return time_us(score, copies)


def top_k_us(row: Row) -> float:
    copies = min(rotation_count(4 * row["m"] * row["context"]), 64)
    scores = torch.randn(copies, row["m"], row["context"], device="cuda")
    scores[0].topk(KEPT, sorted=False)
    return time_us(lambda call: scores[call % copies].topk(KEPT, sorted=False), copies)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    for row in rows:
        if row["case"].startswith("top-k"):
            row["peers"] = {"pytorch": top_k_us(row)}
    for row in rows:
        if row["case"].startswith("scores"):
            row["target_us"] = scores_us(row)
            row["peers"] = {"deep-gemm": row["target_us"]}
