"""Both directions against the compressed-tensors package, and transformers through it."""

import json

import pytest

pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")
pytest.importorskip("transformers", reason="needs the transformers package")

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16"}
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
TOKENS = torch.arange(12).reshape(1, 12)


def make_model(model_type="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        model_type, num_attention_heads=4, num_key_value_heads=2, **(sizes | settings)
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


def load_model(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def fused_weights(model, name):
    parent, _, leaf = name.rpartition(".")
    group = next((group for group in FUSED if leaf in group), (leaf,))
    return torch.cat([model.get_submodule(f"{parent}.{each}").weight for each in group])


@torch.no_grad()
def compress_with_package(model, folder, targets_by_format):
    """Rounds to nearest with the package's own functions, and saves as it does."""
    groups = {
        fmt: preset_name_to_scheme(PRESETS[fmt], targets)
        for fmt, targets in targets_by_format.items()
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        settings = layer.quantization_scheme.weights
        global_scale = getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(*fused_weights(model, name).aminmax()))
        blocks = layer.weight.unflatten(1, (-1, settings.group_size))
        scales, _ = calculate_qparams(*blocks.aminmax(dim=2), settings, global_scale)
        layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def assert_dequantize_agrees(cli, folder, plain_folder):
    cli.succeed("dequantize", folder, plain_folder)
    ours, theirs = load_model(plain_folder), load_model(folder)
    # The package decompresses during the first forward pass.
    assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    for name, weight in ours.named_parameters():
        assert torch.equal(weight, theirs.get_parameter(name)), name


@pytest.mark.parametrize("fmt", PRESETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bits_equal_the_packages_in_f32(cli, tmp_path, fmt, dtype):
    model = make_model(dtype=dtype)
    with torch.no_grad():
        weight = model.model.layers[0].mlp.down_proj.weight
        weight *= torch.logspace(3, -6, len(weight)).unsqueeze(1)
        weight[5] = 0
        model.model.layers[1].mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path / "plain")
    cli.succeed("quantize", tmp_path / "plain", tmp_path / "ours", "--format", fmt)
    compress_with_package(model.float(), tmp_path / "theirs", {fmt: ["Linear"]})

    ours = load_file(tmp_path / "ours/model.safetensors")
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if "_proj" in name):
        assert ours[name].dtype == theirs[name].dtype
        assert torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8)), name


@pytest.mark.parametrize("fmt", PRESETS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"tie_word_embeddings": True}, {"intermediate_size": 72, "attention_bias": True}],
    ids=["usual", "tied", "misfit"],
)
def test_the_package_loads_our_shards(cli, tmp_path, fmt, settings):
    make_model(**settings).save_pretrained(tmp_path / "plain", max_shard_size="40KB")
    cli.succeed("quantize", tmp_path / "plain", tmp_path / "ours", "--format", fmt)
    assert (tmp_path / "ours/model.safetensors.index.json").exists()
    assert_dequantize_agrees(cli, tmp_path / "ours", tmp_path / "back")


@pytest.mark.parametrize(
    "targets",
    [
        {"nvfp4": ["Linear"]},
        {"mxfp4": ["Linear"]},
        {"nvfp4": ["re:.*self_attn.*_proj"], "mxfp4": ["re:.*mlp.*_proj"]},
    ],
    ids="+".join,
)
def test_we_load_the_packages_folder(cli, tmp_path, targets):
    compress_with_package(make_model(), tmp_path / "theirs", targets)
    report = json.loads(cli.succeed("inspect", tmp_path / "theirs", "--json"))
    assert {matrix["format"] for matrix in report["matrices"]} == {"bf16", *targets}
    assert_dequantize_agrees(cli, tmp_path / "theirs", tmp_path / "back")


def test_modelopt_layout_gives_the_same_values(cli, tmp_path):
    compress_with_package(make_model(), tmp_path / "ct", {"nvfp4": ["Linear"]})
    tensors = {}
    for name, tensor in load_file(tmp_path / "ct/model.safetensors").items():
        if name.endswith("weight_global_scale"):
            tensors[name.replace("global_scale", "scale_2")] = 1 / tensor[0]
            tensors[name.replace("weight_global_scale", "input_scale")] = torch.tensor(1.0)
        else:
            tensors[name.removesuffix("_packed")] = tensor
    (tmp_path / "mo").mkdir()
    save_file(tensors, tmp_path / "mo/model.safetensors")
    (tmp_path / "mo/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')

    for source in ["ct", "mo"]:
        cli.succeed("dequantize", tmp_path / source, tmp_path / f"{source}32", "--dtype", "f32")
    torch.testing.assert_close(
        load_file(tmp_path / "mo32/model.safetensors"),
        load_file(tmp_path / "ct32/model.safetensors"),
        rtol=2**-21,
        atol=0,
    )
