"""Writes a page beside each file in bench/results, and the tables of docs/performance.md."""

import json
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROOT = Path(__file__).parents[1]
BEGIN, END = "<!-- bench/tables.py writes from here -->\n", "<!-- to here. -->\n"
PREFACE = (
    "bench/tables.py writes this page. [Benchmarks](../../docs/benchmarks.md) has the method, and\n"
    "[Performance](../../docs/performance.md) a whole step's times. † marks a missed target.\n"
)
ROW_GROUPS = {"1": (1,), "2–16": (2, 8, 16), "32–256": (32, 64, 128, 256), "1024+": (1024, 4096)}
OWN_LIBRARY_PEER = {"bf16": "cublas-bf16", "fp8": "cublas-fp8", "fp8-block": "cublas-fp8-block"}
HUMMING = dict.fromkeys(["nvfp4-a8", "mxfp4-a8", "int4-a8"], "humming-a8")
DECODE = {"cudnn": "cuDNN", "flashinfer": "FlashInfer", "flash-attention-2": "FlashAttention-2"}
PREFILL = {
    "flash-attention-3": "FlashAttention-3",
    "cudnn": "cuDNN",
    "flash-attention-2": "FlashAttention-2",
}
SPARSE = {"flash-mla": "FlashMLA", "deep-gemm": "DeepGEMM", "pytorch": "PyTorch"}
RECURRENCES = {"delta": "Gated delta rule", "kda": "KDA", "mamba2": "Mamba2"}
ATTENTION_CASE = ["Query heads/KV heads/D", "Sequences × keys"]


def table(title: str, headings: Iterable[object], lines: Iterable[Iterable[object]]) -> str:
    head = list(headings)
    cells: list[Iterable[object]] = [head, ["---"] * len(head), *lines]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells)


def distinct(rows: list[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def flagged_us(row: Row) -> str:
    return f"{row['us']:.1f}{' †' * (row['us'] > row.get('target_us', math.inf))}"


def peer(row: Row, name: str) -> str:
    return f"{row['peers'][name]:.1f}" if name in row.get("peers", {}) else ""


def by_format(title: str, rows: list[Row], cell: Callable[[list[Row]], str]) -> str:
    lines = [
        [
            name,
            *(cell([row for row in alike if row["m"] in group]) for group in ROW_GROUPS.values()),
        ]
        for (name,), alike in distinct(rows, "format").items()
    ]
    return (
        table(title, ["Format", *(f"M = {group}" for group in ROW_GROUPS)], lines) if rows else ""
    )


def targets_met(rows: list[Row]) -> str:
    ratios = [row["us"] / row["target_us"] for row in rows if "target_us" in row]
    return f"{sum(ratio <= 1 for ratio in ratios)} of {len(ratios)}, {max(ratios):.2f}"


def against(title: str, rows: list[Row], peer_of: Callable[[Row], str | None]) -> str:
    def speed_up(group: list[Row]) -> str:
        ratios = [row["peers"][peer_of(row)] / row["us"] for row in group]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})"

    timed = [row for row in rows if peer_of(row) in row["peers"]]
    return by_format(
        f"Speed-up over {title}: the geometric mean, with the worst case in brackets.",
        timed,
        speed_up,
    )


def beside_peer(title: str, rows: list[Row], name: str, *keys: str) -> str:
    timed = [row for row in rows if name in row["peers"]]
    lines = [
        [
            ", ".join([*key[:-2], f"{key[-2]}×{key[-1]}"]),
            *(f"{flagged_us(row)} ({peer(row, name)})" for row in alike),
        ]
        for key, alike in distinct(timed, *keys, "n", "k").items()
    ]
    return table(title, ["Weight", *(f"M = {m}" for (m,) in distinct(timed, "m"))], lines)


def w4a8_table(rows: list[Row]) -> str:
    title = "W4A8 in µs, with humming-kernels in brackets. Beside NVFP4 that is its MXFP4."
    return beside_peer(title, [row for row in rows if row["m"] >= 64], "humming-a8", "format")


def deep_gemm_table(rows: list[Row]) -> str:
    return beside_peer("Blockwise FP8 in µs, with DeepGEMM in brackets.", rows, "deep-gemm")


def linear_tables(rows: list[Row]) -> str:
    shapes = distinct([row for row in rows if row["format"] == "nvfp4"], "n", "k")
    times = [
        [
            f"{n}×{k}",
            f"{alike[0]['floor_us']:.1f}",
            *map(flagged_us, alike),
        ]
        for (n, k), alike in shapes.items()
    ]
    counts = [f"M = {m}" for (m,) in distinct(rows, "m")]
    return (
        table(
            "NVFP4 GEMM times in µs.",
            ["N×K", "Floor, M = 1", *counts],
            times,
        )
        + by_format(
            "Cases that meet their target, and the worst ratio of time to target.",
            rows,
            targets_met,
        )
        + against(
            "cuBLASLt in bf16", [r for r in rows if r["format"] != "bf16"], lambda _: "cublas-bf16"
        )
        + against(
            "cuBLASLt in the same format", rows, lambda row: OWN_LIBRARY_PEER.get(row["format"])
        )
        + against("humming-kernels", rows, lambda row: HUMMING.get(row["format"], "humming"))
        + w4a8_table(rows)
        + deep_gemm_table(rows)
    )


def moe_tables(rows: list[Row]) -> str:
    text = ""
    for (case,), layer in distinct(rows, "case").items():
        lines = []
        for (name,), alike in distinct(layer, "format").items():
            lines.append([name, *(f"{flagged_us(row)} ({row['target_us']:.0f})" for row in alike)])
            for key in HUMMING.get(name, "humming"), "deep-gemm":
                if key in alike[-1]["peers"]:
                    label = "DeepGEMM" if key == "deep-gemm" else "humming"
                    lines.append([f"{label}, {name}", *(peer(row, key) for row in alike)])
        lines.append(["PyTorch, bf16", *(peer(row, "torch-bf16") for row in alike)])
        title = (
            f"An MoE layer in µs, with targets in brackets. Experts/hidden/inner/top-k: {case}.\n"
            "Peers run only its two GEMMs."
        )
        text += table(title, ["Tokens", *(row["m"] for row in alike)], lines)
    return text


def attention_cells(row: Row) -> list[object]:
    heads = f"{row['heads']}/{row['kv_heads']}/{row['head_dim']}"
    return [heads, row["case"].replace("x", "×"), flagged_us(row)]


def decode_table(rows: list[Row]) -> str:
    lines = [
        [
            *attention_cells(row),
            f"{row['floor_us']:.1f}",
            *(peer(row, name) for name in DECODE),
            f"{flagged_us(fp8)} ({fp8['floor_us']:.1f})",
        ]
        for row, fp8 in distinct(rows, "heads", "case").values()
    ]
    headings = [*ATTENTION_CASE, "Sluice", "Floor", *DECODE.values(), "FP8 cache (its floor)"]
    return table("Paged decode in µs. cuDNN and FlashAttention-2 are not paged.", headings, lines)


def verify_tables(rows: list[Row]) -> str:
    grid = [
        row | {"keys": row["case"].split(",")[0], "queries": row["m"] // row["batch"]}
        for row in rows
        if ", chain" in row["case"] or ", tree" in row["case"]
    ]
    lines = [
        [
            name,
            keys.replace("x", "×"),
            f"{alike[0]['floor_us']:.1f}",
            *(" / ".join(map(flagged_us, pair)) for pair in distinct(alike, "queries").values()),
        ]
        for (name, keys), alike in distinct(grid, "format", "keys").items()
    ]
    title = "Verifying drafts with heads 64/8/128, in µs: a chain / a tree."
    counts = [f"{count} queries" for (count,) in distinct(grid, "queries")]
    text = table(title, ["Cache", "Sequences × keys", "Floor", *counts], lines)
    lines = [
        [row["format"], row["case"].replace("x", "×"), flagged_us(row)]
        for row in rows
        if ", ragged" in row["case"] or ", decode" in row["case"]
    ]
    title = (
        "Calls that leave more to the device, in µs. A ragged call has no `max_query_length`.\n"
        "An empty slot has no queries, and a keyless one has a query whose output is zeroed."
    )
    return text + table(title, ["Cache", "Case", "Sluice"], lines)


def compared_table(title: str, rows: list[Row], column: Callable[[Row], str]) -> str:
    if not rows:
        return ""
    lines = [
        [case.replace("x", "×"), *(f"{row['us']:.1f} ({row['plain_us']:.1f})" for row in alike)]
        for (case,), alike in distinct(rows, "case").items()
    ]
    return table(title, ["Case", *dict.fromkeys(map(column, rows))], lines)


def invariant_table(rows: list[Row]) -> str:
    title = "Batch-invariant attention in µs, with the plain plan's time in brackets."
    latent = [row for row in rows if "MLA" in row["case"]]
    return compared_table(
        title,
        [row for row in rows if row not in latent],
        lambda row: f"{row['heads']}/8/{row['head_dim']}, {row['format']}",
    ) + compared_table("The same for MLA.", latent, lambda row: f"{row['heads']} heads")


def pages_table(rows: list[Row]) -> str:
    title = "Pages whose size is no power of two, in µs, with the time for 16 keys in brackets."
    return compared_table(title, rows, lambda row: f"{row['page_size']} keys")


def prefill_tables(rows: list[Row]) -> str:
    others = [row for row in rows if row["format"] != "bf16"]
    rows = [row for row in rows if row not in others]
    lines = [
        [
            *attention_cells(row),
            f"{row['tflops']:.0f}",
            *(peer(row, name) for name in PREFILL),
            flagged_us(paged),
        ]
        for row, paged in distinct(rows, "heads", "head_dim", "batch", "context").values()
    ]
    headings = [*ATTENTION_CASE, "Sluice", "TFLOP/s", *PREFILL.values(), "Sluice, paged"]
    text = table("Causal prefill in µs.", headings, lines)
    lines = [
        [
            row["format"],
            *attention_cells(row),
            f"{row['tflops']:.0f}",
            peer(row, "flash-attention-3"),
            peer(row, "bf16"),
        ]
        for row in others
    ]
    title = "Other causal prefills in µs. `fp8` has FP8 queries too. FlashAttention-3 is not paged."
    headings = [
        "Format",
        *ATTENTION_CASE,
        "Sluice",
        "TFLOP/s",
        "FlashAttention-3",
        "Sluice in bf16",
    ]
    return text + table(title, headings, lines)


def prefix_table(rows: list[Row]) -> str:
    lines = (
        [row["case"].replace("x", "×"), f"{row['us']:.1f}", peer(row, "unmerged")] for row in rows
    )
    headings = ["Sequences × (shared + own keys)", "Two calls and a merge", "One call"]
    return table("Decode on a shared prefix, in µs.", headings, lines)


def mla_table(rows: list[Row]) -> str:
    lines = [
        [
            heads,
            case.replace("x", "×"),
            flagged_us(plain),
            f"{plain['floor_us']:.1f}",
            peer(plain, "flash-mla"),
            "".join(map(flagged_us, fp8)),
        ]
        for (heads, case), (plain, *fp8) in distinct(rows, "heads", "case").items()
    ]
    headings = ["Heads", "Sequences × keys", "Sluice", "Floor", "FlashMLA", "Sluice, FP8 cache"]
    return table("Paged MLA decode in µs.", headings, lines)


def absorb_table(rows: list[Row]) -> str:
    lines = [
        [name, *(f"{row['us']:.1f} ({row['floor_us']:.1f})" for row in alike)]
        for (name,), alike in distinct(rows, "format").items()
    ]
    cases = [f"{case.capitalize()}, M = {m}" for case, m in distinct(rows, "case", "m")]
    title = "The per-head GEMMs of 128 heads in µs, with floors in brackets."
    return table(title, ["`kv_b_proj`", *cases], lines)


def sparse_table(rows: list[Row]) -> str:
    lines = [
        [
            row["case"].capitalize(),
            row["m"],
            f"{row['context'] // 1024}k",
            row.get("heads", ""),
            row["format"],
            flagged_us(row),
            f"{row['floor_us']:.1f}",
            ", ".join(f"{SPARSE[name]} {us:.1f}" for name, us in row.get("peers", {}).items()),
        ]
        for row in rows
    ]
    headings = ["Case", "Tokens", "Keys", "Heads", "Format", "Sluice", "Floor", "Peer"]
    return table("Sparse attention in µs, keeping 2048 keys.", headings, lines)


def recurrent_target_us(row: Row) -> float | None:
    """Prefill has none until its peer is timed."""
    if row["case"].endswith("decode"):
        return float(1.08 * row["floor_us"] + 3)
    share = 0.5 if row["case"] == "delta prefill" and row["m"] >= 8192 else 0.7
    return share * row["peers"]["fla"] if "fla" in row.get("peers", {}) else None


def recurrent_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        rule, phase = row["case"].split()
        target = recurrent_target_us(row)
        lines.append(
            [
                f"{RECURRENCES[rule]}, {phase}",
                f"{row['heads']}/{row['key_heads']}/{row['key_dim']}/{row['value_dim']}",
                f"{row['batch']}×{row['m'] // row['batch']}",
                flagged_us(row | {"target_us": target or row["us"]}),
                f"{target:.1f}" if target else "",
                f"{row['floor_us']:.1f}",
                peer(row, "fla"),
                f"{row['layer_us']:.1f}",
            ]
        )
    title = (
        "Recurrent layers in µs. Sluice's decode includes the convolution and the gated norm.\n"
        "Prefill, and all of FLA's figures, are the recurrence alone. FLA's Mamba2 is its simple\n"
        "GLA, which reads B and C for each head and not for each group."
    )
    headings = ["Case", "Heads/key heads/K/V", "Sequences × tokens", "Sluice", "Target", "Floor"]
    return table(title, [*headings, "FLA", "Sluice, whole layer"], lines)


def sample_table(rows: list[Row]) -> str:
    names = {"all": "Every option on", "reject": "Rejection sampling, 4 drafts"}
    lines = [
        [
            names[row["case"]],
            row["batch"],
            flagged_us(row),
            f"{row['floor_us']:.1f}",
            peer(row, "plain"),
            peer(row, "pytorch"),
        ]
        for row in rows
    ]
    headings = ["Case", "Sequences", "Sluice", "Floor", "Top-k and top-p alone", "PyTorch"]
    return table("Sampling from 151,936 bf16 logits, in µs.", headings, lines)


def move_table(rows: list[Row]) -> str:
    lines = (
        [row["case"], row["batch"], f"{row['us']:.1f}", f"{row['floor_us']:.1f}"]
        + [peer(row, "by-layer")]
        for row in rows
    )
    headings = ["Cache", "Sequences", "One launch", "Floor", "A launch for each layer"]
    return table("Moving 4 accepted drafts of each sequence in all layers, in µs.", headings, lines)


def options_table(rows: list[Row]) -> str:
    lines = (
        [
            row["case"],
            row["m"],
            f"{row['us']:.1f} ({row['floor_us']:.1f})",
            f"{peer(row, 'plain')} ({row['plain_floor_us']:.1f})",
        ]
        for row in rows
    )
    title = (
        "Plans with and without a fused option, in µs, with floors in brackets. Without the\n"
        "chunked mask, each chunk is a sequence. Without ReLU², the experts have SwiGLU."
    )
    return table(title, ["Option", "Tokens", "With", "Without"], lines)


def lora_table(rows: list[Row]) -> str:
    lines = [
        [
            name,
            m,
            f"{plain['us']:.1f}",
            *(f"+{row['added_us'] / plain['us']:.0%}" for row in adapted),
        ]
        for (name, m), (plain, *adapted) in distinct(rows, "format", "m").items()
    ]
    title = "A whole Llama 3.1 8B layer in µs, and what 8 adapters of rank 16 add."
    return table(title, ["Format", "Tokens", "No adapters", "One stream", "Two branches"], lines)


def neighbours_table(title: str, rows: list[Row]) -> str:
    lines = [
        [row["case"], f"{row['us']:.1f}", row["neighbour"], f"{row['neighbour_us']:.1f}"]
        for row in rows
    ]
    return table(title, ["Call", "Time", "Neighbour", "Time"], lines)


def cliffs_table(rows: list[Row]) -> str:
    title = "Calls off the grids above, in µs. Each should be within 1.25 times its neighbour."
    return neighbours_table(title, rows)


def sweep_table(rows: list[Row]) -> str:
    worst = {
        row["case"].split(",")[0]: row for row in sorted(rows, key=lambda row: float(row["ratio"]))
    }
    title = "For each weight, the worst GEMM that the sweep finds beside a larger one, in µs."
    return neighbours_table(title, [worst[weight] for weight in sorted(worst)])


def step_table(card: str, rows: list[Row]) -> str:
    lines = [
        [
            row["case"],
            row["format"],
            row["m"],
            f"{row['us']:.0f}",
            f"{row['tokens_per_s']:.0f}",
            f"{row['floor_percent']:.1f}%"
            + " †" * (row["floor_percent"] < row.get("target_percent", 0)),
            f"{row['target_percent']:.0f}%" if "target_percent" in row else "",
            " / ".join(filter(None, (peer(row, "pytorch"), peer(row, "pytorch-compile")))),
            peer(row, "llama-cpp"),
            f"{row['invariant_ratio'] - 1:+.0%}" if "invariant_ratio" in row else "",
        ]
        for row in rows
    ]
    headings = [
        "Model",
        "Format",
        "Batch",
        "µs",
        "Tokens/s",
        "Floor's share",
        "Target",
        "PyTorch / compiled, µs",
        "llama.cpp, µs",
        "Batch invariance",
    ]
    return table(f"A whole decode step on the {card}, at a context of 1024.", headings, lines)


def timeline_table(rows: list[Row]) -> str:
    kinds: dict[str, str | tuple[str, ...]] = {
        "Norm": "rms_norm",
        "Cache write": ("cache_write", "latent_write"),
        "Attention": ("decode", "append_decode", "mla"),
        "Recurrence": "recurrent",
        "Routing": "route",
        "Experts' sum": "moe_sum",
    }

    def mean(stages: list[Row], prefix: str | tuple[str, ...]) -> str:
        times = [stage["us"] for stage in stages if stage["kernel"].startswith(prefix)]
        return f"{sum(times) / len(times):.1f}" if times else ""

    lines = [
        [*case, *(mean(stages, prefix) for prefix in kinds.values())]
        for case, stages in distinct(rows, "case", "format", "m").items()
    ]
    title = "The stages between a step's GEMMs, in µs from the end of the stage before."
    return table(title, ["Model", "Format", "Batch", *kinds], lines)


def model_prefill_table(rows: list[Row]) -> str:
    lines = [
        [
            row["case"],
            row["format"],
            row["m"],
            f"{row['us'] / 1e3:.1f}" + " †" * (row["us"] > row["target_us"]),
            f"{row['roof_us'] / 1e3:.1f}",
        ]
        for row in rows
    ]
    headings = ["Model", "Format", "Tokens", "Sluice", "Roof"]
    return table("From a prompt to its first token, in ms.", headings, lines)


def quantize_table(rows: list[Row]) -> str:
    lines = [
        [name, *(f"{row['us']:.1f} / {row['dequantize_us']:.1f}" for row in alike)]
        for (name,), alike in distinct(rows, "format").items()
    ]
    counts = distinct(rows, "m")
    lines.append(
        ["A device copy", *(f"{alike[0]['peers']['copy']:.1f}" for alike in counts.values())]
    )
    title = f"Quantising / dequantising bf16 rows of {rows[0]['k']}, in µs."
    return table(title, ["Format", *(f"M = {m}" for (m,) in counts)], lines)


def runtime_table(rows: list[Row]) -> str:
    lines = [
        [row["case"], f"{row['us']:.2f}", f"{row['added_us']:.2f} µs over the bare call"]
        if "added_us" in row
        else [
            row["case"],
            f"{row['us']:.0f}",
            f"{row['gb_per_s']:.1f} GB/s" if "gb_per_s" in row else "",
        ]
        for row in rows
    ]
    return table(
        "Host time. The bare call is the same call made directly to the driver or cuBLASLt.",
        ["Case", "µs", ""],
        lines,
    )


def start_table(rows: list[Row]) -> str:
    lines = ([row["case"].capitalize(), f"{row['us'] / 1e6:.1f}"] for row in rows)
    return table("A cold start.", ["Point", "Seconds"], lines)


def torch_table(rows: list[Row]) -> str:
    lines = ([row["format"], f"{row['us']:.1f}", peer(row, "pytorch")] for row in rows)
    headings = ["Format", "`sluice.torch.Linear`", "`nn.Linear` in bf16"]
    return table("Host time of an eager call, in µs.", headings, lines)


def generate_table(rows: list[Row]) -> str:
    lines = (
        [
            row["format"],
            f"{1e6 / row['us']:.0f}",
            f"{1e6 / row['peers']['transformers']:.0f}",
            f"{row['peers']['transformers'] / row['us']:.2f}",
            f"{row['model_bytes'] / 1e9:.1f}",
            f"{row['peak_load_bytes'] / row['model_bytes']:.2f}",
        ]
        for row in rows
    )
    headings = ["Format", "Tokens/s", "Plain transformers in bf16", "Speed-up", "Model, GB"]
    title = "transformers' `generate` at the shape of Llama 3.1 8B, batch 1."
    return table(title, [*headings, "Peak while loading, over the model"], lines)


def hybrid_table(rows: list[Row]) -> str:
    lines = (
        [row["case"].capitalize(), row["m"], f"{row['us']:.0f}", peer(row, "transformers")]
        for row in rows
    )
    title = f"An eager call of {rows[0]['layers']} layers of Qwen3.5 in bf16, batch 1, in µs."
    return table(title, ["Call", "Tokens", "`from_pretrained`", "Plain transformers"], lines)


def summary_table(cards: dict[str, list[Row]]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for card, rows in cards.items():
        for row in rows:
            if row["suite"] == "recurrent" and (target := recurrent_target_us(row)):
                row["target_us"] = target
        for (suite,), alike in distinct([r for r in rows if "target_us" in r], "suite").items():
            cells.setdefault(suite, {})[card] = targets_met(alike)
    lines = ([f"`{suite}`", *(met.get(card, "") for card in cards)] for suite, met in cells.items())
    title = "Cases that meet their target, and the worst ratio of time to target."
    return table(title, ["Suite", *cards], lines)


def main() -> None:
    writers = {
        "linear": linear_tables,
        "moe": moe_tables,
        "decode": decode_table,
        "verify": verify_tables,
        "prefill": prefill_tables,
        "invariant": invariant_table,
        "pages": pages_table,
        "prefix": prefix_table,
        "mla": mla_table,
        "absorb": absorb_table,
        "sparse": sparse_table,
        "recurrent": recurrent_table,
        "sample": sample_table,
        "move": move_table,
        "options": options_table,
        "lora": lora_table,
        "timeline": timeline_table,
        "model-prefill": model_prefill_table,
        "cliffs": cliffs_table,
        "sweep": sweep_table,
        "quantize": quantize_table,
        "runtime": runtime_table,
        "start": start_table,
        "torch": torch_table,
        "generate": generate_table,
        "hybrid": hybrid_table,
    }
    cards, steps = {}, ""
    for path in sorted((ROOT / "bench" / "results").glob("*.json"), reverse=True):
        results = json.loads(path.read_bytes())
        suites = distinct(results["rows"], "suite")
        tables = (write(suites[name,]) for name, write in writers.items() if (name,) in suites)
        path.with_suffix(".md").write_text(f"# {results['device']}\n\n{PREFACE}{''.join(tables)}")
        cards[path.stem.upper()] = results["rows"]
        steps += step_table(path.stem.upper(), suites.get(("step",), []))
    page = ROOT / "docs" / "performance.md"
    text = page.read_text()
    before, after = text[: text.index(BEGIN)], text[text.index(END) :]
    page.write_text(f"{before}{BEGIN}{summary_table(cards)}{steps}\n{after}")


if __name__ == "__main__":
    main()
