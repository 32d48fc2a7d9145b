"""Each setting and tensor of a model gives the logits of transformers, or is refused by name."""

import shutil

import pytest
from decoder_models import FAMILIES, edit_config, edit_tensors, save_model
from decoder_support import PROMPT, assert_within_bf16_error, run, torch, trace

LAYER = "model.layers.0."
MIMO = "mimo_v2_flash"
KIMI = "kimi_linear"
NEMOTRON = "nemotron_h"
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 8.0}
TRAINED = "original_max_position_embeddings"
ALL_KEYS = {"index_topk": len(PROMPT)}  # With fewer, rounding swaps keys that nearly tie.


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def copy_of(originals, tmp_path):
    """A setting or a tensor that is given as `...` is left out."""

    def change(contents, changes):
        for key, value in changes.items():
            if value is ...:
                del contents[key]
            else:
                contents[key] = value

    def copy(family, settings=None, tensors=None):
        folder = shutil.copytree(originals[family], tmp_path / "model")
        edit_config(folder, lambda config: change(config, settings or {}))
        edit_tensors(folder, lambda stored: change(stored, tensors or {}))
        return folder

    return copy


@pytest.fixture
def traces_of(tmp_path):
    options = ("--device", "host", "--tokens", 1)
    return lambda folder: trace(folder, [PROMPT], tmp_path / "logits", *options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {TRAINED: 16}),
        ("llama", {TRAINED: 16}),
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": ...}),
        ("qwen3", {"rope_parameters": YARN | {"factor": None, TRAINED: 16}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"sliding_window": ...}),
        (
            "qwen3_moe",
            {
                "use_sliding_window": True,
                "sliding_window": 5,
                "layer_types": ["full_attention", "sliding_attention", "full_attention"],
            },
        ),
        ("qwen3_moe", {"sliding_window": 5, "mlp_only_layers": [1], "hidden_act": "swish"}),
        (MIMO, {"sliding_window_size": 4, "attention_value_scale": None}),
        (MIMO, {"rope_parameters": ..., "mlp_layer_types": ..., "attention_value_scale": ...}),
        (MIMO, {"n_group": 3, "topk_group": 1, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": False, "routed_scaling_factor": ...}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("deepseek_v32", {"index_topk": ..., "mlp_layer_types": ..., "layer_types": ...}),
        ("glm_moe_dsa", ALL_KEYS | {"indexer_types": ..., "index_topk_pattern": "FSF"}),
        (
            "glm_moe_dsa",
            ALL_KEYS | {"indexer_types": ..., "index_topk_freq": 2, "index_skip_topk_offset": 1},
        ),
        ("qwen3_5", {"layer_types": ..., "full_attention_interval": 2, "rms_norm_eps": 0.01}),
        ("qwen3_5", {"rope_parameters": {"rope_theta": 100.0}, "partial_rotary_factor": 0.5}),
        ("qwen3_5", {"rope_parameters": ...}),
        (KIMI, {"moe_renormalize": False, "num_expert_group": 3, "routed_scaling_factor": ...}),
        (KIMI, {"num_experts_per_token": 3, "rms_norm_eps": 0.01}),
        (NEMOTRON, {"time_step_limit": [0.4, 0.9], "layer_norm_epsilon": 0.01}),
        ("gemma3", {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": ...}),
        ("gemma3", {"rope_parameters": ..., "hidden_activation": "gelu"}),
        ("gemma4", {"rope_parameters": ..., "final_logit_softcapping": None, "rms_norm_eps": 0.01}),
    ],
)
def test_a_setting_is_applied_as_transformers_applies_it(family, settings, copy_of, traces_of):
    folder = copy_of(family, settings)
    assert_within_bf16_error(folder, traces_of(folder))


def store_only_the_head(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def add_needless_tensors(tensors):
    tensors[LAYER + "mlp.up_proj.bias"] = torch.zeros(160)
    for name in "self_attn.rotary_emb.inv_freq", "self_attn.k_scale":
        tensors[LAYER + name] = torch.ones(1)
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(1, 1)


def store_experts_apart(tensors, parts):
    """`parts` are the layers that gate_up_proj becomes."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, projection = name.rsplit(".", 1)
        weights, biases = tensors.pop(name).mT, tensors.pop(f"{name}_bias")
        layers = parts if projection == "gate_up_proj" else [projection]
        for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            for first, layer in enumerate(layers):
                rows = slice(first, None, len(layers))
                tensors[f"{experts}.{index}.{layer}.weight"] = weight[rows].contiguous()
                tensors[f"{experts}.{index}.{layer}.bias"] = bias[rows].clone()


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("llama", store_only_the_head),
        ("qwen3", add_needless_tensors),
        ("gpt_oss", lambda tensors: store_experts_apart(tensors, ["gate_proj", "up_proj"])),
        ("gpt_oss", lambda tensors: store_experts_apart(tensors, ["gate_up_proj"])),
    ],
)
def test_another_way_to_store_a_model_gives_the_same_logits(family, edit, copy_of, traces_of):
    folder = copy_of(family)
    [(_, expected)] = traces_of(folder)
    edit_tensors(folder, edit)
    [(_, logits)] = traces_of(folder)
    assert torch.equal(logits, expected)


def test_a_missing_bias_is_zero_and_leaves_the_others(copy_of, traces_of):
    name = LAYER + "self_attn.q_proj.bias"
    folder = copy_of("llama", tensors={name: ...})
    traces = traces_of(folder)
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(256).bfloat16()}))
    assert_within_bf16_error(folder, traces)


@pytest.mark.parametrize(
    ("family", "settings", "text"),
    [
        ("llama", {"is_causal": False}, "is_causal: expected true"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"attention_bias": False}, "k_proj.bias: expected no such tensor"),
        ("llama", {"mlp_bias": False}, "down_proj.bias: expected no such tensor"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters: expected one"),
        ("qwen3", {"use_sliding_window": False}, "use_sliding_window: expected true"),
        ("qwen3", {"layer_types": "full_attention"}, "layer_types: expected"),
        ("qwen3_moe", {"norm_topk_prob": "true"}, "norm_topk_prob: expected true or false"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, LAYER + "mlp.gate_proj"),
        ("gpt_oss", {"num_local_experts": 4}, "router: expected [4, 128] by config.json"),
        (MIMO, {"rope_parameters": {"full_attention": YARN}}, 'rope_type: expected "default"'),
        (MIMO, {"rope_parameters": YARN}, "expected settings for full_attention"),
        (MIMO, {"partial_rotary_factor": 0.5}, "partial_rotary_factor: expected 0.334"),
        (MIMO, {"layer_types": ...}, "layers.2.self_attn.k_proj: expected [384, 128]"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate: expected true"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, 'output_gate_type: expected "silu"'),
        ("qwen3_5", {"linear_num_key_heads": 3}, "in_proj_qkv: expected [480, 128]"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, "conv1d.weight: expected [1248]"),
        ("qwen3_5", {"model_type": "qwen3_5"}, "text_config: expected the text model's"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob: expected true"),
        (KIMI, {"mla_use_nope": False}, "mla_use_nope: expected true"),
        (KIMI, {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        (
            KIMI,
            {
                "layer_types": ...,
                "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]},
            },
            "linear_attn_config: expected each layer in either",
        ),
        (NEMOTRON, {"mlp_hidden_act": "gelu"}, 'mlp_hidden_act: expected "relu2"'),
        (NEMOTRON, {"sliding_window": 8}, "sliding_window: expected null"),
        (NEMOTRON, {"time_step_limit": [1, 0.5]}, "time_step_limit: expected the least"),
        (NEMOTRON, {"layers_block_type": ["conv"]}, "layers_block_type: expected"),
        (NEMOTRON, {"layers_block_type": ..., "hybrid_override_pattern": "MX"}, 'got "MX"'),
        (NEMOTRON, {"use_conv_bias": False}, "conv1d.bias: expected no such tensor"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping: expected null"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation: expected gelu"),
        ("gemma3", {"rope_parameters": YARN}, "expected settings for each type of layer"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor: expected 1"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers: expected"),
        ("gemma4", {"attention_k_eq_v": True}, "2.self_attn.v_proj.weight: expected no such"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(family, settings, text, copy_of):
    result = run(copy_of(family, settings), [[1]], "--device", "host")
    assert (result.returncode, result.stdout) == (1, "")
    assert text in result.stderr


@pytest.mark.parametrize(
    ("family", "name", "values"),
    [
        ("llama", LAYER + "self_attn.q_norm.weight", torch.ones(64)),
        ("llama", "lm_head.bias", torch.ones(307)),
        ("qwen3", LAYER + "self_attn.sinks", torch.ones(6)),
        ("qwen3", LAYER + "self_attn.k_norm.weight", ...),
        ("qwen3_moe", LAYER + "mlp.shared_expert.up_proj.weight", torch.ones(96, 128)),
        ("qwen3_moe", LAYER + "mlp.experts.0.up_proj.bias", torch.ones(96)),
        ("qwen3_moe", LAYER + "mlp.gate.e_score_correction_bias", torch.ones(6)),
        ("gpt_oss", LAYER + "self_attn.sinks", ...),
        ("gpt_oss", LAYER + "mlp.router.bias", ...),
        (MIMO, "model.layers.1.mlp.gate.e_score_correction_bias", ...),
        ("qwen3_5", LAYER + "linear_attn.conv1d.bias", torch.ones(416)),
        (KIMI, LAYER + "self_attn.dt_bias", torch.ones(3)),
        (NEMOTRON, "backbone.layers.2.mixer.q_proj.bias", torch.ones(384)),
        ("gemma4", LAYER + "layer_scalar", ...),
    ],
)
def test_a_tensor_too_many_or_too_few_is_named(family, name, values, copy_of):
    result = run(copy_of(family, tensors={name: values}), [[1]], "--device", "host")
    assert (result.returncode, result.stdout) == (1, "")
    assert name in result.stderr


def test_an_adapter_is_not_passed_over(copy_of):
    folder = copy_of("llama")
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json: expected no adapter" in run(folder, [[1]]).stderr
