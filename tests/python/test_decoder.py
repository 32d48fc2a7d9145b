"""The example decoder against transformers, on small seeded models of each family."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from decoder_models import FAMILIES, GEMMA4_WITH_EXPERTS, edit_config, save_model
from decoder_support import (
    DECODER,
    DEVICES,
    assert_within_bf16_error,
    generate,
    needs_gpu,
    run,
    torch,
    trace,
)
from safetensors.torch import load_file, save_file

# Chunks end inside the first prompt, and the last prompt has nothing to prefill.
PROMPTS = [[(7 * i * i + length) % 307 for i in range(length)] for length in (45, 6, 1)]
SAMPLED = ("--chunk", 32, "--tokens", 64, "--temperature", 2)


@pytest.fixture(params=DEVICES)
def traces_of(request, tmp_path):
    return lambda folder: trace(
        folder, PROMPTS, tmp_path / "logits", "--device", request.param, *SAMPLED
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_64_replayed_steps_match_transformers(family, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", family)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("deepseek_v3", {"q_lora_rank": None}, id="moonlight"),
        pytest.param("nemotron_h", {"moe_latent_size": 64}, id="nemotron_h with latent experts"),
        pytest.param("gemma4", GEMMA4_WITH_EXPERTS, id="gemma4 with experts"),
    ],
)
def test_another_shape_of_a_family_matches(family, settings, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", family, **settings)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("deepseek_v3", {"n_shared_experts": 2}, id="two widths"),
        pytest.param("qwen3_5_moe", {"shared_expert_intermediate_size": 96}, id="gated"),
        pytest.param(
            "qwen3_5_moe",
            {"shared_expert_intermediate_size": 192, "multimodal": True, "renamed": True},
            id="gated, two widths, stacked",
        ),
        pytest.param("qwen3_5_moe", {"shared_expert_intermediate_size": 160}, id="no multiple"),
    ],
)
def test_a_shared_expert_matches_in_the_banks_or_apart(family, settings, traces_of, tmp_path):
    """In FAMILIES, DeepSeek's has one width, and Qwen's is narrower than an expert."""
    folder = save_model(tmp_path / "model", family, **settings)
    if settings.get("renamed"):
        tensors = load_file(folder / "model.safetensors")
        assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize(
    ("family", "settings", "format_"),
    [
        ("deepseek_v3", {"n_shared_experts": 2}, "nvfp4"),
        ("deepseek_v3", {"n_shared_experts": 2}, "fp8-block"),
        ("qwen3_5_moe", {"shared_expert_intermediate_size": 256}, "mxfp4"),
    ],
)
def test_a_quantised_shared_expert_matches_in_the_banks(
    family, settings, format_, traces_of, cli, tmp_path
):
    """Quantised ones are cut only at multiples of 128."""
    folder = save_model(tmp_path / "model", family, moe_intermediate_size=128, **settings)
    cli.succeed("quantize", folder, tmp_path / "quantized", "--format", format_)
    cli.succeed("dequantize", tmp_path / "quantized", tmp_path / "plain", "--dtype", "f32")
    assert_within_bf16_error(tmp_path / "plain", traces_of(tmp_path / "quantized"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_plain_types_match(dtype, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe", dtype)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", ["nvfp4"]),
        ("qwen3", ["fp8-block"]),
        ("mimo_v2_flash", ["fp8-block"]),
        ("deepseek_v3", ["fp8-block"]),
        ("deepseek_v3", ["nvfp4"]),
        ("qwen3_5_moe", ["fp8-block", "--ignore", "*in_proj_[ab]"]),
        ("nemotron_h", ["nvfp4"]),
        ("llama", ["mxfp8", "--ignore", "*0.self_attn.k_proj"]),
    ],
)
def test_a_quantised_model_matches_its_values(family, options, traces_of, cli, tmp_path):
    folder = save_model(tmp_path / "model", family)
    cli.succeed("quantize", folder, tmp_path / "quantized", "--format", *options)
    cli.succeed("dequantize", tmp_path / "quantized", tmp_path / "plain", "--dtype", "f32")
    assert_within_bf16_error(tmp_path / "plain", traces_of(tmp_path / "quantized"))


def test_gpt_oss_with_mxfp4_experts_matches_its_values(traces_of, cli, tmp_path):
    folder = save_model(tmp_path / "model", "gpt_oss")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(
            121, 123, (experts, n, k // 32), dtype=torch.uint8
        )
        if "down_proj" in name:
            tensors[f"{name}_blocks"][:, :experts] = 0  # As keep_routes_clear left it.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    cli.succeed("dequantize", folder, tmp_path / "plain")
    assert_within_bf16_error(tmp_path / "plain", traces_of(folder))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_oss"])
def test_a_config_as_older_releases_wrote_it_gives_the_same_tokens(family, tmp_path):
    folder = save_model(tmp_path / "model", family)
    expected = generate(folder, PROMPTS, "--tokens", 8)

    def as_before_version_5(config):
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": int(rope.pop("rope_theta")), "rope_scaling": rope}
        rope["type"] = rope.pop("rope_type")
        config.pop("layer_types", None)
        if family != "llama":
            del config["head_dim"]

    edit_config(folder, as_before_version_5)
    path = folder / "config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    assert generate(folder, PROMPTS, "--tokens", 8) == expected


def test_a_sequence_ends_at_a_stop_and_does_not_depend_on_its_batch(tmp_path):
    folder = save_model(tmp_path / "model", "qwen3")
    options = ("--device", "host", "--tokens", 6, "--temperature", 2)
    first, second = generate(folder, PROMPTS[:2], *options)
    assert generate(folder, PROMPTS[1:2], *options, "--seed", 1, "--chunk", 2) == [second]
    assert generate(folder, PROMPTS[:2], *options, "--stop", first[2]) == [
        first[:3] + [-1] * 3,
        second,
    ]


def test_what_cannot_be_run_is_named(tmp_path):
    folder = save_model(tmp_path / "model", "llama")
    clean = (folder / "config.json").read_text()
    for changes, prompt, text in [
        ({}, [307], "token ids from 0 to 306, got 307"),
        ({}, ["one"], "stdin: expected token ids, got one"),
        ({}, [], "stdin: expected a line of token ids"),
        ({"model_type": "gemma"}, [1], 'gemma3 or gemma4, got "gemma"'),
        ({"hidden_size": "128"}, [1], 'hidden_size: expected a positive number, got "128"'),
        ({"head_dim": 32}, [1], "q_proj: expected [128, 128] by config.json, got [256, 128]"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, [1], 'or yarn, got "dynamic"'),
        ({"tie_word_embeddings": False}, [1], "lm_head"),
        ({"rms_norm_eps": float("nan")}, [1], '"rms_norm_eps": N'),
    ]:
        (folder / "config.json").write_text(json.dumps(json.loads(clean) | changes))
        result = run(folder, [prompt])
        assert (result.returncode, result.stdout) == (1, "")
        assert text in result.stderr


def wait_until_idle(pid):
    """Kernels that no call has needed may still be compiling in the background."""
    before = None
    while before != (ticks := Path(f"/proc/{pid}/stat").read_text().split()[13:15]):
        before = ticks
        time.sleep(0.5)


@needs_gpu
def test_100000_replays_leave_memory_level(tmp_path):
    folder = save_model(tmp_path / "model", "gpt_oss")
    command = [DECODER, folder, "--device=cuda", "--tokens=140000", "--temperature=2"]
    torch.cuda.mem_get_info()
    levels = []
    # A full pipe holds the decoder back, so it is still running at the last reading.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as decoder:
        with decoder.stdin:
            decoder.stdin.write(b"1 2 3\n")
        for step, _ in enumerate(decoder.stdout):
            if step in (2000, 102_000):
                wait_until_idle(decoder.pid)
                pages = int(Path(f"/proc/{decoder.pid}/statm").read_text().split()[1])
                levels.append((pages, torch.cuda.mem_get_info()[0]))
    assert decoder.returncode == 0
    (pages_before, free_before), (pages_after, free_after) = levels
    assert free_after == free_before
    assert pages_after - pages_before < 100  # A leak of one byte in each replay is 25 pages.
