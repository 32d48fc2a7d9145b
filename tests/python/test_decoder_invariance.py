"""With --batch-invariant, the example decoder's logits depend on nothing but the tokens before."""

import pytest
from decoder_models import save_model
from decoder_support import needs_gpu, run, torch, trace


# The host's reference is invariant anyway, so a short sequence checks that the option reaches it.
@pytest.mark.parametrize(
    ("device", "length"), [("host", 9), pytest.param("cuda", 1500, marks=needs_gpu)]
)
@pytest.mark.parametrize(
    ("family", "format_"),
    [
        ("llama", None),
        ("qwen3", "nvfp4"),
        ("qwen3_moe", None),
        ("deepseek_v3", None),
        ("deepseek_v32", "fp8-block"),
    ],
)
def test_logits_have_the_same_bits_in_any_chunks_and_batch(
    family, format_, device, length, cli, tmp_path
):
    folder = save_model(tmp_path / "model", family)
    if format_:
        cli.succeed("quantize", folder, folder := tmp_path / "quantized", "--format", format_)

    def last_trace(prompts, *options):
        options = ("--batch-invariant", "--device", device, *options)
        return trace(folder, prompts, tmp_path / "logits", *options)[-1]

    prompt = [(3 * i * i + i) % 307 for i in range(length)]
    sequence, logits = last_trace([prompt], "--tokens", 4)
    neighbours = [prompt[1:] * 2, *([token] for token in prompt[: length // 8])]
    for prompts, *options in [
        ([prompt], "--tokens", 4, "--chunk", 1),
        ([*neighbours, prompt], "--tokens", 4, "--chunk", 2 + length // 7),
        ([sequence[:-1]], "--tokens", 1, "--chunk", 2 * length),  # What was decoded is prefilled.
    ]:
        assert torch.equal(last_trace(prompts, *options)[1], logits), options


def test_recurrent_layers_are_refused(tmp_path):
    result = run(save_model(tmp_path, "nemotron_h"), [[1]], "--batch-invariant")
    assert (result.returncode, result.stdout) == (1, "")
    assert "batch invariance: expected a model with no recurrent layers" in result.stderr
