"""The peers of the bf16 Llama rows of the step suite: a PyTorch step, captured as a graph.

It is written for speed: joined projections, a fused norm, a contiguous cache of exactly the
context, and PyTorch's choice of attention kernel. It is timed as it is, and with each layer
under `torch.compile` in its default mode.
"""

import statistics
from collections.abc import Callable

import torch
from peer_timing import Row
from torch.nn import functional

# Layers, hidden, query heads, KV heads, head size, inner, vocabulary.
SHAPES = {
    "llama-3.1-8b": (32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.2-1b": (16, 2048, 32, 8, 64, 8192, 128256),
}
# The method of bench/step.cpp.
STEPS = 16
RUNS = 7


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Llama:
    def __init__(self, name: str, batch: int, context: int) -> None:
        layers, hidden, self.heads, self.kv_heads, self.size, inner, vocabulary = SHAPES[name]
        self.norm = torch.full_like(normal(hidden), hidden**-0.5)
        self.table = normal(vocabulary, hidden)
        self.cos, self.sin = normal(2, self.size)
        self.tokens = torch.arange(batch, device="cuda")
        self.position = torch.tensor([context - 1], device="cuda")
        self.layers = [
            (
                normal((self.heads + 2 * self.kv_heads) * self.size, hidden),
                normal(hidden, self.heads * self.size),
                normal(2 * inner, hidden),
                normal(hidden, inner),
                normal(batch, self.kv_heads, context, self.size),
                normal(batch, self.kv_heads, context, self.size),
            )
            for _ in range(layers)
        ]

    def project(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, self.norm.shape, self.norm, 1e-5) @ weight.T

    def attend(self, qkv: torch.Tensor, *cache: torch.Tensor) -> torch.Tensor:
        heads = qkv.view(len(qkv), -1, 1, self.size)
        before_rope, values = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
        rotated = torch.addcmul(
            before_rope * self.cos, before_rope.roll(self.size // 2, -1), self.sin
        )
        # Inductor does these in place, where it would copy the cache to assign to a slice.
        cache[0].index_copy_(2, self.position, rotated[:, self.heads :])
        cache[1].index_copy_(2, self.position, values)
        queries = rotated[:, : self.heads]
        mixed = functional.scaled_dot_product_attention(
            queries, cache[0], cache[1], enable_gqa=True
        )
        return mixed.flatten(1)

    def run_layer(self, hidden: torch.Tensor, *layer: torch.Tensor) -> None:
        qkv, output, gate_up, down, *cache = layer
        hidden.addmm_(self.attend(self.project(hidden, qkv), *cache), output.T)
        gate, up = self.project(hidden, gate_up).chunk(2, -1)
        hidden.addmm_(functional.silu(gate) * up, down.T)

    def step(self, run_layer: Callable[..., None]) -> None:
        hidden = self.table[self.tokens]
        for layer in self.layers:
            run_layer(hidden, *layer)
        torch.argmax(self.project(hidden, self.table), -1, out=self.tokens)


def step_us(model: Llama, run_layer: Callable[..., None]) -> float:
    model.step(run_layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.step(run_layer)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS + 1)]
    for mark in marks:
        for _ in range(STEPS):
            graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False)]
    return float(1e3 * statistics.median(times) / STEPS)


def add_peers(rows: list[Row]) -> None:
    for row in rows:
        if row["format"] == "bf16" and row["case"] in SHAPES:
            model = Llama(row["case"], row["m"], row["context"])
            compiled = torch.compile(model.run_layer, fullgraph=True, dynamic=False)
            row.setdefault("peers", {})["pytorch"] = step_us(model, model.run_layer)
            row["peers"]["pytorch-compile"] = step_us(model, compiled)
