"""Times sluice.torch beside plain PyTorch and transformers, and adds its rows to a results file.

`linear` is the host's time for an eager call of one row. `generate` is transformers' own loop at
Llama 3.1 8B's shape, with a static cache and compiled. It needs 40 GB of GPU memory, and 16 GB
in TMPDIR.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import sluice.torch
import torch
import transformers
from python_calls import host_us

Row = dict[str, Any]

# Small enough that the GPU keeps up with the host.
SIZE = 1024
PROMPT, NEW_TOKENS, REPEATS = 1024, 256, 3
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def linear_rows() -> list[Row]:
    plain = torch.nn.Linear(SIZE, SIZE, bias=False, device="cuda", dtype=torch.bfloat16)
    plain.requires_grad_(False)
    x = torch.randn(1, SIZE, device="cuda", dtype=torch.bfloat16)
    rows = []
    for format in ("nvfp4", "bf16"):
        layer: Any = sluice.torch.Linear.from_linear(plain, format)
        torch.testing.assert_close(layer(x), x @ layer.dequantize().T, atol=0.02, rtol=0.02)
        sluice.wait_for_kernels()
        row = {"suite": "torch", "case": "linear", "format": format, "m": 1, "n": SIZE, "k": SIZE}
        pairs = [(host_us(partial(layer, x)), host_us(partial(plain, x))) for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append(row | {"us": ours, "peers": {"pytorch": theirs}})
    return rows


def time_generate(folder: str, format: str | None, barrier: Any, lock: Any) -> Row:
    """Of plain transformers if there is no format. The models compile at once, and run in turn."""
    token_times: list[float] = []

    def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token_times.append(time.perf_counter())
        return scores

    try:
        if format is None:
            load = transformers.AutoModelForCausalLM.from_pretrained
            model = load(folder, use_kernels=False).to("cuda")
        else:
            model = sluice.torch.from_pretrained(folder, "cuda", format)
        size = sum(each.nbytes for each in [*model.parameters(), *model.buffers()])
        row = {"model_bytes": size, "peak_load_bytes": torch.cuda.max_memory_reserved()}
        prompt = torch.arange(PROMPT, device="cuda")[None]
        generate = partial(
            model.generate,
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            cache_implementation="static",
            pad_token_id=0,
            logits_processor=[note_time],
        )
        for _ in range(2):
            generate()
        sluice.wait_for_kernels()
    finally:
        barrier.wait()
    times = []
    with lock:
        for _ in range(REPEATS):
            start = time.perf_counter()
            assert generate().cpu().shape == (1, PROMPT + NEW_TOKENS)
            times.append(time.perf_counter() - start)
    steps = [end - start for start, end in pairwise(token_times[-NEW_TOKENS:])]
    return row | {
        "us": 1e6 * statistics.median(times) / NEW_TOKENS,
        "step_us": 1e6 * statistics.median(steps),
    }


def save_random_model(folder: str) -> None:
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")


def generate_rows() -> list[Row]:
    formats = [None, "nvfp4", "bf16"]
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(len(formats), context) as pool,
    ):
        save_random_model(folder)
        torch.cuda.empty_cache()
        shared: dict[str, Any] = {"barrier": manager.Barrier(len(formats)), "lock": manager.Lock()}
        plain, *ours = pool.map(partial(time_generate, folder, **shared), formats)
    peers = {"transformers": plain["us"], "transformers-step": plain["step_us"]}
    common = {"suite": "generate", "case": "llama-3.1-8b", "m": 1, "batch": 1}
    return [
        common | {"format": format, "peers": peers} | row
        for format, row in zip(formats[1:], ours, strict=True)
    ]


def main() -> None:
    suites = {"generate": generate_rows, "linear": linear_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="made, or read and rewritten")
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    arguments = parser.parse_args()
    path, device = arguments.file, torch.cuda.get_device_name()
    results = json.loads(path.read_bytes()) if path.exists() else {"device": device, "rows": []}
    if results["device"] != device:
        raise SystemExit(f"{path} is from an {results['device']}, not from this GPU")
    for name in arguments.only:
        rows = suites[name]()
        print(*rows, sep="\n")
        others = [row for row in results["rows"] if row["suite"] != rows[0]["suite"]]
        results["rows"] = others + rows
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
