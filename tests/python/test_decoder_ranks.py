"""The example decoder with --ranks, against itself on one rank."""

import importlib.util
import os
from pathlib import Path

import pytest
from decoder_models import FAMILIES, GEMMA4_WITH_EXPERTS, save_model
from decoder_support import errors_beside_bf16, needs_gpu, row_errors, run, torch, trace

PROMPTS = [[(7 * i * i + length) % 307 for i in range(length)] for length in (45, 6)]


def traced(folder, *options):
    return trace(folder, PROMPTS, folder.parent / "logits", "--chunk", 32, "--tokens", 4, *options)


def assert_alike(folder, ranks, device="host", plain=None):
    """Each may err as transformers does in bf16, so the two differ by at most twice that."""
    alone = traced(folder, "--device", device)
    divided = traced(folder, "--device", device, "--ranks", ranks)
    differences = []
    for (one, expected), (other, logits) in zip(alone, divided, strict=True):
        # A near tie may send them to different tokens.
        shared = len(os.path.commonprefix([one, other]))
        differences.append(row_errors(logits[:shared], expected[:shared]))
    _, rounding = errors_beside_bf16(plain or folder, alone)
    assert torch.cat(differences).median() <= 2 * rounding.median()
    assert torch.cat(differences).max() <= 2 * rounding.max()


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_logits_of_one(family, tmp_path):
    assert_alike(save_model(tmp_path / "model", family), 2)


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        pytest.param("llama", {}, 4, id="more ranks than KV heads"),
        pytest.param("deepseek_v3", {"q_lora_rank": None}, 2, id="no query latent"),
        pytest.param("nemotron_h", {"moe_latent_size": 64}, 2, id="latent experts"),
        pytest.param("gemma4", GEMMA4_WITH_EXPERTS, 2, id="experts beside an MLP"),
    ],
)
def test_other_shapes_do_too(family, settings, ranks, tmp_path):
    assert_alike(save_model(tmp_path / "model", family, **settings), ranks)


@pytest.mark.parametrize("format", ["nvfp4", "fp8-block"])
def test_a_quantised_model_is_cut_between_its_blocks(format, cli, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3")
    cli.succeed("quantize", folder, tmp_path / "quantized", "--format", format)
    cli.succeed("dequantize", tmp_path / "quantized", tmp_path / "plain", "--dtype", "f32")
    assert_alike(tmp_path / "quantized", 2, plain=tmp_path / "plain")


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_gpus_give_the_logits_of_one(family, monkeypatch, tmp_path):
    if wheel := importlib.util.find_spec("nvidia.nccl"):
        libraries = Path(wheel.submodule_search_locations[0]) / "lib"
        monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=os.pathsep)
    ranks = 2 ** (min(torch.cuda.device_count(), 8).bit_length() - 1)
    sizes = {"num_attention_heads": 8, "intermediate_size": 256}
    if family == "qwen3_moe":
        sizes["num_experts"] = 8
    assert_alike(save_model(tmp_path / "model", family, **sizes), ranks, "cuda")


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", [3], "--ranks: expected a divisor of the 4 query heads, got 3"),
        ("qwen3", [3], "--ranks: expected a divisor or a multiple of the 2 KV heads, got 3"),
        ("qwen3", [6], "ranks: expected at most 5 to share 160 in multiples of 32, got 6"),
        ("llama", [2, "--batch-invariant"], "excludes"),
    ],
)
def test_what_cannot_be_divided_is_refused_once(family, options, cause, tmp_path):
    folder = save_model(tmp_path / "model", family)
    result = run(folder, PROMPTS, "--device", "host", "--ranks", *options)
    assert result.returncode != 0 and not result.stdout
    assert result.stderr.count(cause) == 1


def test_heads_within_a_block_of_scales_are_refused(cli, tmp_path):
    folder = save_model(tmp_path / "model", "llama")
    cli.succeed("quantize", folder, tmp_path / "quantized", "--format", "fp8-block")
    result = run(tmp_path / "quantized", PROMPTS, "--device", "host", "--ranks", 2)
    assert result.returncode == 1
    assert "--ranks: cannot divide model.layers.0.self_attn.k_proj" in result.stderr
