"""gpt-oss's expert banks through the command line, against transformers' own decoder."""

import json

import pytest

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")

BANK = "model.layers.0.mlp.experts.gate_up_proj"


def test_inspect_check_and_dequantize_know_the_banks(cli, tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 12, 90, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(118, 130, (3, 12, 90), dtype=torch.uint8, generator=generator)
    bias = torch.ones(3, 12, dtype=torch.bfloat16)
    path = tmp_path / "experts.safetensors"
    safetensors.save_file(
        {f"{BANK}_blocks": blocks, f"{BANK}_scales": scales, f"{BANK}_bias": bias}, path
    )

    report = json.loads(cli.succeed("inspect", path, "--json"))
    assert [(bank["name"], bank["shape"]) for bank in report["banks"]] == [(BANK, [3, 12, 2880])]
    assert report["parameters"] == 3 * 12 * 2881
    assert "3 x 12 x 2880" in cli.succeed("inspect", path)
    assert cli.succeed("check", path).endswith("1 distinct layer within the bound\n")

    cli.succeed("dequantize", path, tmp_path / "plain")
    plain = safetensors.load_file(tmp_path / "plain" / "model.safetensors")
    assert plain.keys() == {BANK, f"{BANK}_bias"}
    assert torch.equal(plain[BANK], mxfp4.convert_moe_packed_tensors(blocks, scales).cpu())
