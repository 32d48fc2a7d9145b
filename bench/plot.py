"""Draws docs/speed.svg from bench/results/h200.json. It needs matplotlib."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import pyplot, rcParams
from matplotlib.axes import Axes

Row = dict[str, Any]

ROOT = Path(__file__).parents[1]
PEERS = {
    "cublas-bf16": "cuBLASLt, bf16",
    "humming": "humming-kernels",
    "torch-bf16": "PyTorch, bf16",
    "cudnn": "cuDNN",
    "flashinfer": "FlashInfer",
    "flash-attention-2": "FlashAttention-2",
    "flash-attention-3": "FlashAttention-3",
}


def draw(axes: Axes, title: str, rows: list[Row], label: Callable[[Row], str]) -> None:
    """Each peer's time over ours."""
    for color, (peer, name) in enumerate(PEERS.items()):
        points = [
            (index, row["peers"][peer] / row["us"])
            for index, row in enumerate(rows)
            if peer in row["peers"]
        ]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", color=f"C{color}", label=name)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(rows)), map(label, rows), fontsize=8)
    axes.set_title(title, fontsize=10)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8, frameon=False)


def main() -> None:
    results = json.loads((ROOT / "bench" / "results" / "h200.json").read_bytes())

    def having(**fields: object) -> list[Row]:
        return [row for row in results["rows"] if fields.items() <= row.items()]

    def tokens(row: Row) -> str:
        return str(row["m"])

    def batch(row: Row) -> str:
        return str(row["case"]).replace("x", "×")

    plain = {"format": "bf16", "head_dim": 128}
    prefill = [row for row in having(suite="prefill", **plain) if "paged" not in row["case"]]
    panels = {
        "NVFP4 28672×4096, by rows": (having(suite="linear", format="nvfp4", n=28672), tokens),
        "NVFP4 experts 128/2048/768/8, by tokens": (
            having(suite="moe", format="nvfp4", case="128/2048/768/8"),
            tokens,
        ),
        "Paged decode, heads 32/8/128": (having(suite="decode", **plain), batch),
        "Causal prefill, heads 32/8/128": (prefill, batch),
    }
    rcParams["svg.fonttype"] = "none"
    rcParams["svg.hashsalt"] = "sluice"
    figure, grid = pyplot.subplots(2, 2, figsize=(9, 5.5), layout="constrained")
    figure.suptitle(f"A peer's time over Sluice's on an {results['device']}: above 1, Sluice leads")
    for axes, (title, (rows, label)) in zip(grid.flat, panels.items(), strict=True):
        draw(axes, title, rows, label)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
