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

# The package's preset for each format that Sluice writes, then for those that it only reads.
WRITTEN = {
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "mxfp8": "MXFP8A16",
    "fp8-block": "FP8_BLOCK",
    "fp8": "FP8_DYNAMIC",
}
PRESETS = WRITTEN | {"fp8 tensor": "FP8", "int4": "W4A16", "int4 asymmetric": "W4A16_ASYM"}
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
TOKENS = torch.arange(12).reshape(1, 12)


def make_model(model_type="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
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


def blocks_of(weight, settings):
    """The values under each scale, along the last axis."""
    n, k = weight.shape
    usual = (n if settings.strategy == "tensor" else 1, settings.group_size or k)
    height, width = settings.block_structure or usual
    padded = torch.nn.functional.pad(weight, (0, -k % width, 0, -n % height))
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)


@torch.no_grad()
def compress_with_package(model, folder, targets_by_format):
    """Rounds to nearest with the package's own functions, and saves as it does."""
    groups = {
        fmt: preset_name_to_scheme(PRESETS[fmt], targets)
        for fmt, targets in targets_by_format.items()
    }
    for scheme in groups.values():
        scheme.input_activations = None
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        settings = layer.quantization_scheme.weights
        global_scale = getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(*fused_weights(model, name).aminmax()))
        blocks = blocks_of(layer.weight, settings)
        scales, zeros = calculate_qparams(*blocks.aminmax(dim=2), settings, global_scale)
        layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
        if not settings.symmetric:
            layer.weight_zero_point.copy_(zeros)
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


@pytest.mark.parametrize("fmt", WRITTEN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bits_equal_the_packages_in_f32(cli, tmp_path, fmt, dtype):
    # Float scales take the model's type, so only those of an f32 model can be compared.
    model = make_model(dtype=dtype).to(torch.float32 if fmt.startswith("fp8") else dtype)
    with torch.no_grad():
        weight = model.model.layers[0].mlp.down_proj.weight
        weight *= torch.logspace(3, -6, len(weight)).unsqueeze(1)
        weight[5] = 0
        if "fp8" in fmt:
            weight += 0  # Sluice keeps the sign of -0, as PyTorch's cast does and the package not.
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


@pytest.mark.parametrize("fmt", WRITTEN)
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
        *({fmt: ["Linear"]} for fmt in PRESETS),
        {"nvfp4": ["re:.*self_attn.*_proj"], "mxfp4": ["re:.*mlp.*_proj"]},
        {
            "fp8": ["re:.*self_attn.*_proj"],
            "fp8-block": ["re:.*up_proj"],
            "int4": ["re:.*down_proj"],
        },
    ],
    ids="+".join,
)
def test_we_load_the_packages_folder(cli, tmp_path, targets):
    compress_with_package(make_model(), tmp_path / "theirs", targets)
    report = json.loads(cli.succeed("inspect", tmp_path / "theirs", "--json"))
    formats = {name.split()[0] for name in targets}
    assert {matrix["format"] for matrix in report["matrices"]} == {"bf16", *formats}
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
