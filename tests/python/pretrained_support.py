"""Tiny seeded models of transformers', and the comparison of ours with the plain ones."""

import functools
import warnings

import pytest
from api_support import sluice, torch
from torch_support import assert_near, st

transformers = pytest.importorskip("transformers", reason="needs the transformers package")

TOKENS = torch.arange(3, 15).reshape(2, 6)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "initializer_range": 0.06,
}
# Every expert is chosen, so that rounding cannot change a route.
EXPERTS = SIZES | {"num_local_experts": 3, "num_experts_per_tok": 3}
QWEN = SIZES | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GROUPS = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 3}
GROUPS |= {"moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "first_k_dense_replace": 1}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 64}
DELTA |= {"linear_value_head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
KDA = {"linear_num_heads": 2, "linear_head_dim": 64, "layer_types": DELTA["layer_types"]}
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64}
SHARED = {"shared_expert_intermediate_size": 64}
GEMMA = SIZES | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": SIZES | DELTA,
    "qwen3_5_moe_text": QWEN | SHARED | DELTA,
    "qwen3_next": QWEN | SHARED | DELTA,
    "kimi_linear": EXPERTS | LATENT | KDA | {"moe_intermediate_size": 64, "eos_token_id": 2},
    "nemotron_h": SIZES
    | GROUPS
    | MAMBA2
    | {
        "hybrid_override_pattern": "M*E",
        "num_hidden_layers": 3,
        "moe_shared_expert_intermediate_size": 64,
    },
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64},
}
MODELS = {
    "llama": SIZES,
    "qwen2": SIZES | {"tie_word_embeddings": True},
    "mistral": SIZES | {"sliding_window": 4},
    "gemma2": SIZES,
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA
    | {"global_head_dim": 64, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32},
    "phi3": SIZES,
    "gpt_neox": SIZES,
    "falcon": {
        "vocab_size": 64,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    },
    "gpt2": {"vocab_size": 64, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2},
    "mamba": {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 32},
    "mixtral": EXPERTS,
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | SHARED,
    "deepseek_v3": SIZES | GROUPS | LATENT,
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
    "sarvam_moe": QWEN | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 64},
    **HYBRIDS,
}
NAMED = {"llama4_text": "experts interface"}


def save_model(folder, kind, **changes):
    """A seeded model of that type."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, values in model.named_parameters():
        if name.endswith("bias"):
            values.data.normal_(0, 0.05)
        # As they start, a state hardly reaches the next token, and the logits would not test it.
        if kind in HYBRIDS and name.endswith(("A_log", "conv1d.weight", "conv.weight")):
            values.data.normal_(-2 if name.endswith("A_log") else 0, 0.5)
    model.save_pretrained(folder)
    return folder


def model_saver(tmp_path_factory):
    """Gives a model's folder, by its type and any changes to its config. Each is saved once."""
    return functools.cache(
        lambda kind, **changes: save_model(tmp_path_factory.mktemp(kind), kind, **changes)
    )


def quantized(source, folder, format_):
    format_ = sluice.parse_weight_format(format_)
    sluice.quantize_checkpoint(sluice.Checkpoint.open(source), folder / "small", format=format_)
    return folder / "small"


def dequantized(source):
    folder = source.parent / "plain"
    sluice.dequantize_checkpoint(sluice.Checkpoint.open(source), folder, dtype=torch.float32)
    return folder


def load_plain(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def assert_logits_of(model, folder, tokens=TOKENS):
    """As near to float32 as transformers' own bf16 is."""
    exact = load_plain(folder)(tokens).logits
    rounding = (load_plain(folder, torch.bfloat16)(tokens).logits - exact).norm() / exact.norm()
    assert_near(model(tokens.to(model.device)).logits, exact, 1.5 * rounding + 2**-9)


def formats_in(model):
    return {each.format for each in model.modules() if isinstance(each, st.Linear | st.Experts)}


def load(folder, device, *arguments, kind=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sluice did not")
        if kind not in NAMED:
            return st.from_pretrained(folder, device, *arguments, **options)
        with pytest.warns(UserWarning, match=NAMED[kind]):
            return st.from_pretrained(folder, device, *arguments, **options)
