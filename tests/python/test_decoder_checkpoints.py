"""The example decoder reads the hybrid families and Gemma in each form that they are stored in."""

import math

import pytest
from decoder_models import GEMMA4_WITH_EXPERTS, TOWERS, edit_config, edit_tensors, save_model
from decoder_support import PROMPT, assert_within_bf16_error, torch, trace


@pytest.fixture
def traces_of(tmp_path):
    options = ("--device", "host", "--tokens", 2)
    return lambda folder: trace(folder, [PROMPT], tmp_path / "logits", *options)


def assert_same_logits(traces, expected):
    assert torch.equal(traces[0][1], expected[0][1])


@pytest.mark.parametrize("family", TOWERS)
def test_the_text_model_of_a_multimodal_one_matches(family, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", family, multimodal=True)
    assert_within_bf16_error(folder, traces_of(folder))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi_linear", "nemotron_h", "gemma3"])
def test_the_names_inside_transformers_give_the_same_logits(family, traces_of, tmp_path):
    """Qwen's makers store their experts stacked, as this form has them."""
    multimodal = family in TOWERS
    original = save_model(tmp_path / "original", family, multimodal=multimodal)
    renamed = save_model(tmp_path / "renamed", family, multimodal=multimodal, renamed=True)
    assert_same_logits(traces_of(renamed), traces_of(original))


def as_qwen_writes_it(config, tensors):
    text = config["text_config"]
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    del text["tie_word_embeddings"]
    tensors["mtp.fc.weight"] = torch.ones(128, 256)


def as_kimi_writes_it(config, tensors):
    config["linear_attn_config"] = {
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config |= {"first_k_dense_replace": 1, "mla_use_nope": True, "head_dim": 32}
    del config["layer_types"], config["mlp_layer_types"]
    for name in list(tensors):
        tensors[name.replace("layers.0.block_sparse_moe", "layers.0.mlp")] = tensors.pop(name)


def as_nemotron_writes_it(config, tensors):
    config |= {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0.0, math.inf]}
    config |= {"num_hidden_layers": 5, "mamba_n_groups": config.pop("n_groups")}
    del config["layers_block_type"]
    tensors["mtp.layers.0.norm.weight"] = torch.ones(128)


def as_gemma3_writes_it(config, _):
    text = config["text_config"]
    text |= {"rope_theta": 1000, "rope_local_base_freq": 100, "sliding_window_pattern": 2}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    for key in "rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings":
        del text[key]
    del config["tie_word_embeddings"]


def as_gemma4_writes_it(config, tensors):
    text = config["text_config"]
    text |= {"global_head_dim": 512, "use_bidirectional_attention": "vision"}
    text["num_global_key_value_heads"] = 1 if text["attention_k_eq_v"] else None
    del text["per_layer_config"]
    if text["num_kv_shared_layers"]:  # Such layers have weights that nothing uses.
        for name in "k_proj", "v_proj", "k_norm":
            first, shared = (f"model.language_model.layers.{n}.self_attn.{name}" for n in (0, 3))
            tensors[f"{shared}.weight"] = tensors[f"{first}.weight"].clone()


@pytest.mark.parametrize(
    ("family", "settings", "rewrite"),
    [
        ("qwen3_5", {}, as_qwen_writes_it),
        ("kimi_linear", {}, as_kimi_writes_it),
        ("nemotron_h", {}, as_nemotron_writes_it),
        ("gemma3", {}, as_gemma3_writes_it),
        ("gemma4", {}, as_gemma4_writes_it),
        ("gemma4", GEMMA4_WITH_EXPERTS, as_gemma4_writes_it),
    ],
)
def test_its_makers_settings_give_the_same_logits(family, settings, rewrite, traces_of, tmp_path):
    folder = save_model(tmp_path / "model", family, multimodal=family in TOWERS, **settings)
    expected = traces_of(folder)
    edit_config(folder, lambda config: edit_tensors(folder, lambda each: rewrite(config, each)))
    assert_same_logits(traces_of(folder), expected)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("qwen3_5", {}, "nvfp4"),
        ("qwen3_5_moe", {}, "mxfp4"),
        ("qwen3_5_moe", {"renamed": True}, "nvfp4"),
        ("kimi_linear", {}, "nvfp4"),
        ("kimi_linear", {}, "fp8-block"),
        ("nemotron_h", {"moe_latent_size": 64}, "fp8"),
        ("nemotron_h", {}, "mxfp4 --ignore *.experts.*"),
        ("gemma3", {}, "nvfp4"),
        ("gemma4", {}, "mxfp8"),
        ("gemma4", GEMMA4_WITH_EXPERTS, "nvfp4"),
    ],
)
def test_a_quantised_folder_matches_its_values(family, settings, options, traces_of, cli, tmp_path):
    folder = save_model(tmp_path / "model", family, multimodal=family in TOWERS, **settings)
    cli.succeed("quantize", folder, tmp_path / "small", "--format", *options.split())
    cli.succeed("dequantize", tmp_path / "small", tmp_path / "plain", "--dtype", "f32")
    assert_within_bf16_error(tmp_path / "plain", traces_of(tmp_path / "small"))


@pytest.mark.parametrize("family", ["nemotron_h", "gemma4"])
def test_precompile_takes_one_layer_of_each_kind(family, cli, tmp_path):
    """Their layers have only one half, or read the cache of another."""
    folder = save_model(tmp_path / "model", family, multimodal=family in TOWERS)
    command = ("precompile", folder, "--gpu", "h100", "--chunk", 1, "--context", 16)
    assert "kernels for sm_90a" in cli.succeed(*command)
