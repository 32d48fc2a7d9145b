"""Small seeded models of each family that the example decoder runs."""

import json
import re

from decoder_support import torch, transformers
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
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "v_head_dim": 96,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 96,
    "rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
# The tests' sequences have 65 to 109 tokens.
SPARSE = LATENT | {"index_topk": 24, "index_n_heads": 16}
# Three value heads for each key head, and a head of attention of which a quarter is rotated.
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA = {"num_attention_heads": 4, "sliding_window": 16}
SLIDING, FULL = "sliding_attention", "full_attention"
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
    "mimo_v2_flash": {
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 192,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "sliding_window": 16,
        "attention_bias": True,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "routed_scaling_factor": 1.5,
    },
    "deepseek_v3": LATENT | {"kv_lora_rank": 512, "n_group": 3, "attention_bias": True},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "qwen3_5": QWEN3_5 | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe": QWEN3_5
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "shared_expert_intermediate_size": 64,
        "rope_parameters": STRETCHED | {"rope_type": "yarn"},
    },
    "kimi_linear": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "qk_nope_head_dim": 64,
        "v_head_dim": 96,
        "linear_num_heads": 3,
        "bos_token_id": None,
        "eos_token_id": None,
        "linear_head_dim": 64,
        "num_experts": 6,
        "num_experts_per_token": 2,
        "moe_intermediate_size": 96,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "moe", FULL, "mlp", "linear_attention"],
        "mamba_num_heads": 6,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 64,
        "chunk_size": 16,
        "use_bias": True,
        "mlp_bias": True,
        "n_routed_experts": 6,
        "moe_intermediate_size": 96,
        "moe_shared_expert_intermediate_size": 64,
        "routed_scaling_factor": 1.5,
    },
    "gemma3": GEMMA
    | {
        "layer_types": [SLIDING, FULL],
        "query_pre_attn_scalar": 40,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            FULL: {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
        },
    },
    # As the small ones are: heads of 512, shared caches, and an embedding for each layer.
    "gemma4": GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "pad_token_id": 0,
        "vocab_size_per_layer_input": 307,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 3.0,
    },
}
# As the large ones are.
GEMMA4_WITH_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
# The families that are published with a vision tower, and the smallest such tower.
VISION = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "patch_size": 2}
GEMMA_VISION = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
TOWERS = {
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "gemma3": GEMMA_VISION | {"image_size": 32},
    "gemma4": GEMMA_VISION | {"num_key_value_heads": 2, "position_embedding_size": 4},
}
# Their norms multiply by 1 + w, but for the gated one.
OFFSET_NORMS = ("qwen3_5", "qwen3_5_moe", "gemma3")


def keep_routes_clear(model, family, experts):
    """Rounding swaps experts that all but tie, so routers here read evenly spaced values: the first
    few of each embedding, which no layer adds to."""
    growth = 16 if family == "gemma4" else 1  # It scales its embeddings up, and its scores down.
    adds_to_hidden = ("o_proj", "down_proj", "out_proj", "fc2_latent_proj")
    for name, values in model.named_parameters():
        if "embed_tokens" in name or "embeddings" in name:
            values[:, :experts] = torch.rand(len(values), experts).argsort() / 4 / growth
        elif re.search(r"post_attention_layernorm|\d\.norm\.|router\.scale", name):
            values[:experts] = 0 if family in OFFSET_NORMS else 1
        elif name.endswith((".gate.weight", "router.weight", "router.proj.weight")):
            values.zero_()[range(experts), torch.randperm(experts)] = 3 * growth
        elif name.endswith("router.bias"):
            values.zero_()[0] = -100
        elif name.endswith(".experts.down_proj") and family != "gpt_oss":
            values[:, :experts] = 0
        elif ".experts.down_proj" in name:
            values[..., :experts] = 0
        elif any(layer in name for layer in adds_to_hidden):
            values[:experts] = 0
    for name, values in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            values.zero_()[0] = -2


def draw(family, name, values):
    """Every norm, bias, sink and scale is large enough to be missed."""
    if family == "gemma4" and "q_norm" in name:
        values.normal_(1, 0.3).div_(len(values) ** 0.5)  # It holds the scale of the logits.
    elif "norm" in name and family in OFFSET_NORMS and "linear_attn" not in name:
        values.normal_(0, 0.3)
    elif "norm" in name or name.endswith(("sinks", "scale", ".D")):
        values.normal_(1, 0.3)
    elif name.endswith("A_log"):
        values.uniform_(-4, 0)  # So that states last from a token or two to the whole sequence.
    elif name.endswith("dt_bias"):
        values.normal_(-1, 1)
    elif name.endswith("conv1d.bias"):
        values.normal_(0.5, 0.3)  # Around 0, Mamba2's sums may cancel, and magnify any rounding.
    else:
        values.normal_(0, 0.3 if "bias" in name or "conv1d" in name else 0.09)


def save_model(
    folder, family, dtype=torch.bfloat16, *, multimodal=False, renamed=False, **settings
):
    """Tensors have the names of the family's makers or, if `renamed`, those of transformers."""
    torch.manual_seed(0)
    settings = SIZES | FAMILIES[family] | settings
    if multimodal:
        tied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
        config = transformers.AutoConfig.for_model(
            family, text_config=settings, vision_config=TOWERS[family], **tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model_type = f"{family}_text" if family in TOWERS else family
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, values in model.requires_grad_(False).named_parameters():
        draw(family, name, values)
    for name, values in model.named_buffers():
        if name.endswith("layer_scalar"):
            values.uniform_(0.4, 0.7)
    stacks = [values for name, values in model.named_parameters() if ".experts.down_proj" in name]
    if stacks:
        keep_routes_clear(model.get_decoder(), family, len(stacks[0]))
    model.to(dtype).save_pretrained(folder, save_original_format=not renamed)
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
