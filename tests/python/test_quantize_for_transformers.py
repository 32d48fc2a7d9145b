"""What quantize writes, transformers loads rightly or refuses, and the command says which."""

import json
import re

import pytest

pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")
pytest.importorskip("transformers", reason="needs the transformers package")

import torch
import transformers
from safetensors.torch import load_file

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8-block", "fp8"]
TOKENS = torch.arange(3, 15).reshape(1, 12)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "pad_token_id": 0,
}
EXPERTS = SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
# A label is a model type, and after a space what is special about the model.
MODELS = {
    "gemma3": {"text_config": SIZES, "vision_config": TOWER | {"num_attention_heads": 1}},
    "gpt2": {"vocab_size": 64, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2},
    "gpt_neox": SIZES,
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS | {"head_dim": 128},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 128},
    "mamba": {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 32},
    "mixtral": EXPERTS,
    "mixtral stacked": EXPERTS,
    "phimoe": EXPERTS,
    "qwen3_moe": QWEN,
    "qwen3_moe stacked": QWEN,
    "qwen3_moe faint": QWEN | {"initializer_range": 0.002},
    "qwen3_moe ragged_experts": QWEN | {"moe_intermediate_size": 192},
    "qwen3_moe ragged_attention": QWEN | {"head_dim": 96},
    "qwen3_moe own_code": QWEN | {"auto_map": {"AutoModel": "modeling.Model"}},
    "qwen3_moe misfit": QWEN | {"moe_intermediate_size": 72},
    "sarvam_moe": QWEN | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a seeded model, by its label."""
    root = tmp_path_factory.mktemp("models")

    def save(label):
        if not (root / label).exists():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(label.split()[0], **MODELS[label])
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            for name, values in model.named_parameters():
                if name.endswith("bias"):
                    values.data.normal_(0, 0.02)
            model.save_pretrained(root / label, save_original_format="stacked" not in label)
        return root / label

    return save


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def convert(cli, source, folder, fmt, *patterns):
    """Writes folder/small and from it folder/plain. Returns what quantize printed."""
    options = [word for pattern in patterns for word in ("--ignore", pattern)]
    printed = cli.succeed("quantize", source, folder / "small", "--format", fmt, *options)
    cli.succeed("dequantize", folder / "small", folder / "plain")
    original = load_file(source / "model.safetensors")
    restored = load_file(folder / "plain/model.safetensors")
    assert restored.keys() == original.keys()
    for name, tensor in original.items():
        error = (restored[name].float() - tensor.float()).norm()
        assert error <= (0.035 if "fp8" in fmt else 0.13) * tensor.float().norm(), name
    configs = [
        json.loads((each / "config.json").read_text()) for each in (source, folder / "plain")
    ]
    assert configs[0] == configs[1]
    return printed


def share_of(printed):
    return float(re.search(r"([\d.]+)% of the parameters", printed)[1])


def each_format(*labels):
    return [(label, fmt, ()) for label in labels for fmt in FORMATS]


def case_id(value):
    return "+".join(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize(
    ("label", "fmt", "patterns"),
    [
        *each_format("qwen3_moe", "llama4_text", "phimoe", "qwen3_moe stacked"),
        ("gpt_neox", "nvfp4", ()),
        ("mamba", "fp8", ()),
        ("sarvam_moe", "fp8", ()),
        ("gemma3", "nvfp4", ("*.down_proj",)),
        ("gemma3", "fp8", ("*.0.*",)),
        ("gpt_oss", "mxfp4", ()),
        ("gpt_oss", "mxfp4", ("*.down_proj",)),
        ("gpt_oss", "nvfp4", ("*experts*",)),
        ("granitemoe", "mxfp8", ("*experts*",)),
        ("llama4_text", "nvfp4", ("*experts*",)),
        ("llama4_text", "fp8", ("*.1.*gate_up_proj",)),
        ("mixtral", "mxfp4", ("*.w3",)),
        ("mixtral stacked", "nvfp4", ("*.0.*down_proj",)),
        ("qwen3_moe", "nvfp4", ("*.down_proj",)),
        ("qwen3_moe", "mxfp4", ("model.layers.0.*",)),
        ("qwen3_moe", "fp8", ("*.experts.1.up_proj",)),
        ("qwen3_moe", "mxfp8", ("*.down_proj",)),
        ("qwen3_moe misfit", "mxfp4", ()),
        ("qwen3_moe ragged_attention", "fp8-block", ()),
    ],
    ids=case_id,
)
def test_transformers_gives_the_logits_of_the_dequantised_folder(
    cli, saved, tmp_path, label, fmt, patterns
):
    printed = convert(cli, saved(label), tmp_path, fmt, *patterns)
    assert "Loads in: Sluice, transformers" in printed
    assert patterns or share_of(printed) > 50
    if "accelerate" in printed:
        pytest.importorskip("accelerate", reason="needs the accelerate package")
    ours, theirs = load(tmp_path / "plain"), load(tmp_path / "small")
    assert torch.equal(theirs(TOKENS).logits, ours(TOKENS).logits)


@pytest.mark.parametrize(
    ("label", "fmt", "patterns"),
    [
        *each_format("granitemoe", "gpt2"),
        *[("gpt_oss", fmt, ()) for fmt in FORMATS if fmt != "mxfp4"],
        ("gpt_oss", "nvfp4", ("*attn*",)),
        ("gpt2", "fp8", ("*c_attn", "*mlp*")),
        ("qwen3_moe own_code", "mxfp4", ("*.down_proj",)),
        ("qwen3_moe faint", "nvfp4", ()),
        ("qwen3_moe ragged_experts", "fp8-block", ()),
    ],
    ids=case_id,
)
def test_transformers_raises_on_what_it_cannot_load(cli, saved, tmp_path, label, fmt, patterns):
    printed = convert(cli, saved(label), tmp_path, fmt, *patterns)
    assert "Loads in: Sluice\ntransformers cannot load it: " in printed
    assert patterns or share_of(printed) > 50
    with pytest.raises((RuntimeError, ValueError), match=r"quant_method|mismatched|conversion"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    load(tmp_path / "plain")


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(("label", "patterns"), [("gemma3", ["*.0.*down_proj"]), ("phimoe", [])])
def test_the_ignore_list_finds_renamed_layers(cli, saved, tmp_path, label, patterns):
    convert(cli, saved(label), tmp_path, "mxfp4", *patterns)
    by_names = transformers.CompressedTensorsConfig(dequantize=False)
    theirs = load(tmp_path / "small", quantization_config=by_names)
    assert torch.equal(theirs(TOKENS).logits, load(tmp_path / "plain")(TOKENS).logits)


@pytest.mark.parametrize(("label", "fmt"), [("gpt_oss", "fp8"), ("llama4_text", "nvfp4")])
def test_experts_that_another_tool_split_are_stacked_too(cli, saved, tmp_path, label, fmt):
    convert(cli, saved(label), tmp_path, fmt)
    config = json.loads((tmp_path / "small/config.json").read_text())
    del config["sluice_expert_stacks"]
    (tmp_path / "small/config.json").write_text(json.dumps(config))
    cli.succeed("dequantize", tmp_path / "small", tmp_path / "again")
    files = [tmp_path / name / "model.safetensors" for name in ("plain", "again")]
    assert files[0].read_bytes() == files[1].read_bytes()
