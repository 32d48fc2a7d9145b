"""Small seeded models of each family that the example decoder runs."""

import json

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
}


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
        elif name.endswith("experts.down_proj") and model.config.model_type != "gpt_oss":
            values[:, :experts] = 0
        elif "experts.down_proj" in name:
            values[..., :experts] = 0
        elif "o_proj" in name or "down_proj" in name:
            values[:experts] = 0
    for name, values in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            values.zero_()[0] = -2


def save_model(folder, family, dtype=torch.bfloat16, **settings):
    """Every norm, bias and sink is large enough to be missed."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILIES[family] | settings))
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


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
