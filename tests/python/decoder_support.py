"""Runs the example decoder, and transformers on the same tokens."""

import os
import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")
transformers = pytest.importorskip("transformers", reason="needs the transformers package")

ROOT = Path(__file__).parents[2]
DECODER = Path(os.environ.get("SLUICE_DECODER", ROOT / "build" / "bin" / "example_decoder"))

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this test needs a GPU")
DEVICES = ["host", pytest.param("cuda", marks=needs_gpu)]
# Rows' errors vary widely, so a median of a few dozen is off by a fifth either way.
PROMPT = [(7 * i * i + 3) % 307 for i in range(128)]


def run(folder, prompts, *options):
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    command = [DECODER, folder, *map(str, options)]
    return subprocess.run(command, input=lines, capture_output=True, text=True, timeout=600)


def tokens_in(result):
    """Each prompt's new tokens."""
    assert result.returncode == 0, result.stderr
    steps = [map(int, line.split()) for line in result.stdout.splitlines()]
    return [list(tokens) for tokens in zip(*steps, strict=True)]


def generate(folder, prompts, *options):
    return tokens_in(run(folder, prompts, *options))


def trace(folder, prompts, file, *options):
    """Each whole sequence, and the logits after each of its tokens but the last."""
    answers = generate(folder, prompts, "--logits", file, *options)
    prefilled = [len(prompt) - 1 for prompt in prompts]
    decoded = len(answers) * len(answers[0])
    values = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
    *starts, steps = values.view(sum(prefilled) + decoded, -1).split([*prefilled, decoded])
    return [
        (prompt + answers[row], torch.cat([starts[row], steps[row :: len(prompts)]]))
        for row, prompt in enumerate(prompts)
    ]


class FirstProductInFp8(torch.overrides.TorchFunctionMode):
    """The indexer's queries and keys are FP8 by design, which transformers leaves out."""

    is_done = False

    @staticmethod
    def rounded(rows):
        scales = (rows.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return (rows / scales).to(torch.float8_e4m3fn).float() * scales

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and not self.is_done:
            self.is_done, args = True, (self.rounded(args[0]), self.rounded(args[1].mT).mT)
        return function(*args, **(kwargs or {}))


def index_in_fp8(indexer):
    def forward(*args, original=indexer.forward, **kwargs):
        with FirstProductInFp8():
            return original(*args, **kwargs)

    indexer.forward = forward


def load(folder, dtype):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    for module in model.modules():
        if hasattr(module, "limit"):  # Older releases of transformers always use 7.
            module.limit = model.config.swiglu_limit
        if hasattr(module, "weights_proj"):
            index_in_fp8(module)
    return model.requires_grad_(False)


def row_errors(logits, exact):
    return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)


def errors_beside_bf16(folder, traces):
    """Each row's distance from transformers in fp32: ours, and that of transformers in bf16."""
    exact_model, rounding_model = load(folder, torch.float32), load(folder, torch.bfloat16)
    errors = []
    for sequence, logits in traces:
        tokens = torch.tensor([sequence[:-1]])
        exact, rounded = exact_model(tokens).logits[0], rounding_model(tokens).logits[0]
        errors.append(row_errors(torch.stack([logits, rounded.float()]), exact))
    return torch.cat(errors, 1)


def assert_within_bf16_error(folder, traces):
    ours, theirs = errors_beside_bf16(folder, traces)
    for name, each in ("ours", ours), ("transformers in bf16", theirs):
        print(f"{name}: median error {each.median():.4f}, largest {each.max():.4f}")
    assert ours.median() <= theirs.median()
    assert ours.max() <= 1.5 * theirs.max()
