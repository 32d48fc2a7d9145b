"""The example decoder against transformers, on small seeded models of each family."""

import json
import subprocess
from pathlib import Path

import pytest
from decoder_support import (
    DECODER,
    assert_within_bf16_error,
    generate,
    needs_gpu,
    run,
    torch,
    trace,
    transformers,
)
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 307,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "pad_token_id": None,
}
STRETCHED = {"rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {
        "num_attention_heads": 4,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen3": {
        "head_dim": 128,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
        "rope_parameters": STRETCHED | {"rope_type": "yarn"},
    },
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "swiglu_limit": 1.5,
        "rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False},
    },
}
# Chunks end inside the first prompt, and the last prompt has nothing to prefill.
PROMPTS = [[(7 * i * i + length) % 307 for i in range(length)] for length in (45, 6, 1)]
SAMPLED = ("--chunk", 32, "--tokens", 64, "--temperature", 2)


def keep_routes_clear(model, experts):
    """Rounding swaps experts that all but tie, so routers here read evenly spaced values: the first
    few of each embedding, which no layer adds to."""
    for name, values in model.named_parameters():
        if "embed_tokens" in name:
            values[:, :experts] = torch.rand(len(values), experts).argsort() / 4
        elif "post_attention_layernorm" in name:
            values[:experts] = 1
        elif name.endswith(("gate.weight", "router.weight")):
            values.zero_()[range(experts), torch.randperm(experts)] = 3
        elif name.endswith("router.bias"):
            values.zero_()[0] = -100
        elif name.endswith("experts.down_proj") and model.config.model_type == "qwen3_moe":
            values[:, :experts] = 0
        elif "experts.down_proj" in name:
            values[..., :experts] = 0
        elif "o_proj" in name or "down_proj" in name:
            values[:experts] = 0


def save_model(folder, family, dtype=torch.bfloat16):
    """Every norm, bias and sink is large enough to be missed."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILIES[family]))
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, values in model.named_parameters():
        if "norm" in name or "sinks" in name:
            values.normal_(1, 0.3)
        else:
            values.normal_(0, 0.3 if "bias" in name else 0.09)
    if hasattr(config, "num_local_experts"):
        keep_routes_clear(model, config.num_local_experts)
    model.to(dtype).save_pretrained(folder)
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(params=["host", pytest.param("cuda", marks=needs_gpu)])
def traces_of(request, tmp_path):
    return lambda folder: trace(
        folder, PROMPTS, tmp_path / "logits", "--device", request.param, *SAMPLED
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_64_replayed_steps_match_transformers(family, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", family)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_plain_types_match(dtype, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe", dtype)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", ["nvfp4"]),
        ("qwen3", ["fp8-block"]),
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
        ({"model_type": "gemma"}, [1], 'qwen3_moe or gpt_oss, got "gemma"'),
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
                pages = int(Path(f"/proc/{decoder.pid}/statm").read_text().split()[1])
                levels.append((pages, torch.cuda.mem_get_info()[0]))
    assert decoder.returncode == 0
    (pages_before, free_before), (pages_after, free_after) = levels
    assert free_after == free_before
    assert pages_after - pages_before < 100  # A leak of one byte in each replay is 25 pages.
