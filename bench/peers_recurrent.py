"""The peer of the recurrent layers: FLA's Triton kernels, from fla-core.

They run the recurrence alone, on activated gates, from an initial state to a final one. So FLA's
decode lacks the convolution and the gated norm, which ours includes. FLA has no Mamba2 kernel. Its
closest is simple GLA, which gets B and C already repeated for each head and x already scaled by the
step, and adds no D x.
"""

import contextlib
import functools
import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import triton.testing
from fla.ops import gated_delta_rule, kda, simple_gla
from peer_timing import Row, require_near, rotation_count, time_us
from triton.runtime.autotuner import Autotuner

Operands = dict[str, torch.Tensor]

KERNELS = {
    "delta decode": gated_delta_rule.fused_recurrent_gated_delta_rule,
    "delta prefill": gated_delta_rule.chunk_gated_delta_rule,
    "kda decode": kda.fused_recurrent_kda,
    "kda prefill": kda.chunk_kda,
    "mamba2 decode": simple_gla.fused_recurrent_simple_gla,
    "mamba2 prefill": simple_gla.chunk_simple_gla,
}
CHECKED_TOKENS = 100
MOST_COMPILERS = 16


def random_operands(row: Row) -> Operands:
    rule, heads, key_dim = row["case"].split()[0], row["heads"], row["key_dim"]
    tokens = row["batch"], row["m"] // row["batch"]

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    key_heads = heads if rule == "mamba2" else row["key_heads"]
    decays = (heads, key_dim) if rule == "kda" else (heads,)
    operands = {
        "q": random(*tokens, key_heads, key_dim),
        "k": random(*tokens, key_heads, key_dim),
        "v": random(*tokens, heads, row["value_dim"]),
        "g": -0.1 * random(*tokens, *decays, dtype=torch.float32).abs(),
        "initial_state": random(tokens[0], heads, key_dim, row["value_dim"], dtype=torch.float32),
    }
    return operands if rule == "mamba2" else operands | {"beta": random(*tokens, heads).sigmoid()}


def run(row: Row, operands: Operands) -> torch.Tensor:
    options = {"use_qk_l2norm_in_kernel": True} if "beta" in operands else {}
    return KERNELS[row["case"]](**operands, **options, output_final_state=True)[0]


def expected_start(operands: Operands) -> torch.Tensor:
    """The first outputs of the last head of the last sequence."""
    q, k, v, g = (operands[name][-1, :CHECKED_TOKENS, -1].float() for name in "qkvg")
    state, outputs = operands["initial_state"][-1, -1], []
    if "beta" in operands:
        q, k = (torch.nn.functional.normalize(each, dim=1) for each in (q, k))
    for token, update in enumerate(v):
        state = state * g[token].exp().reshape(-1, 1)
        if "beta" in operands:
            update = operands["beta"][-1, token, -1] * (update - k[token] @ state)
        state = state + k[token].outer(update)
        outputs.append(q[token] @ state / len(state) ** 0.5)
    return torch.stack(outputs)


def compile_share(rows: list[Row], rank: int, ranks: int) -> None:
    """Puts a share of the autotuners' candidates into Triton's cache, and launches none of them."""

    def compile_only(tuner: Any, *arguments: Any, **options: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        first = zlib.crc32(tuner.base_fn.__name__.encode())
        for config in tuner.prune_configs(options)[(first + rank) % ranks :: ranks]:
            # The autotuner meets the same error later, and knows whether to skip the candidate.
            with contextlib.suppress(triton.TritonError):
                settings = options | config.all_kwargs() | {"warmup": True}
                tuner.fn.run(*arguments, **settings)[1, 1, 1]  # Indexing builds its launcher.

    Autotuner.run = compile_only
    for row in rows:
        run(row, random_operands(row))


def shorten_autotuning(rows: list[Row]) -> None:
    """Triton compiles some 200 candidates one by one, and times each for 125 ms."""
    ranks = min(len(os.sched_getaffinity(0)), MOST_COMPILERS)
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        for share in [pool.submit(compile_share, rows, rank, ranks) for rank in range(ranks)]:
            if error := share.exception():
                print(f"some of FLA's kernels are left to its autotuner to compile: {error!r}")
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=2, rep=10)


def fla_us(row: Row) -> float:
    first = random_operands(row)
    actual = run(row, first)[-1, :CHECKED_TOKENS, -1].float()
    require_near(actual, expected_start(first), f"fla, {row['case']}")
    count = rotation_count(sum(each.nbytes for each in first.values()))
    copies = [random_operands(row) for _ in range(count)]
    return time_us(lambda call: run(row, copies[call % count]), count)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    shorten_autotuning(rows)
    for row in rows:
        row["peers"] = {"fla": fla_us(row)}
