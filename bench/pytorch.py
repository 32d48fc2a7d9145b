"""Times sluice.torch beside plain PyTorch and transformers, and adds its rows to a results file.

`linear` is the host's time for an eager call of one row. `generate` is transformers' own loop at
Llama 3.1 8B's shape, with a static cache and compiled. It needs 40 GB of GPU memory, and 16 GB
in TMPDIR. `hybrid` is an eager prefill and decode step of a few layers of Qwen3.5.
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
QWEN3_5_LAYERS = {
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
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


def save_random_model(folder: str, config: Any, device: str = "cuda") -> None:
    with torch.device(device):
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
        save_random_model(folder, transformers.LlamaConfig(**LLAMA_8B))
        torch.cuda.empty_cache()
        shared: dict[str, Any] = {"barrier": manager.Barrier(len(formats)), "lock": manager.Lock()}
        plain, *ours = pool.map(partial(time_generate, folder, **shared), formats)
    peers = {"transformers": plain["us"], "transformers-step": plain["step_us"]}
    common = {"suite": "generate", "case": "llama-3.1-8b", "m": 1, "batch": 1}
    return [
        common | {"format": format, "peers": peers} | row
        for format, row in zip(formats[1:], ours, strict=True)
    ]


def time_phases(model: Any, prompt: torch.Tensor, steps: int) -> tuple[list[float], torch.Tensor]:
    """The microseconds of a prefill and of a decode step, and the last step's logits."""
    start = time.perf_counter()
    result = model(prompt, logits_to_keep=1)
    result.logits.cpu()
    prefilled = time.perf_counter()
    for token in prompt[:, :steps].split(1, 1):
        result = model(token, past_key_values=result.past_key_values)
    logits = result.logits.cpu().float()
    return [1e6 * (prefilled - start), 1e6 * (time.perf_counter() - prefilled) / steps], logits


def hybrid_rows(
    sizes: Row = QWEN3_5_LAYERS, device: str = "cuda", tokens: int = 2048, steps: int = 64
) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, transformers.Qwen3_5TextConfig(**sizes), device)
        load = transformers.AutoModelForCausalLM.from_pretrained
        models = load(folder).to(device), sluice.torch.from_pretrained(folder, device, "bf16")
    for model in models:
        model.requires_grad_(False)
    prompt = torch.arange(tokens, device=device)[None]
    theirs, ours = (time_phases(model, prompt, steps)[1] for model in models)
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.05:
        raise SystemExit(f"the hybrid model's logits are off by {error}")
    sluice.wait_for_kernels()
    runs = [[time_phases(model, prompt, steps)[0] for model in models] for _ in range(REPEATS)]
    plain, timed = torch.tensor(runs).median(0).values.tolist()
    common = {"suite": "hybrid", "format": "bf16", "layers": sizes["num_hidden_layers"], "batch": 1}
    return [
        common | {"case": case, "m": m, "us": timed[i], "peers": {"transformers": plain[i]}}
        for i, (case, m) in enumerate([("prefill", tokens), ("decode", 1)])
    ]


def main() -> None:
    suites = {"generate": generate_rows, "hybrid": hybrid_rows, "linear": linear_rows}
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
