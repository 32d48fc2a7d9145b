"""The example decoder runs each layout that quantize gives to experts."""

import pytest
from decoder_models import save_model
from decoder_support import PROMPT, assert_within_bf16_error, trace


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("gpt_oss", fmt) for fmt in ["nvfp4", "mxfp4", "mxfp8", "fp8-block", "fp8"]),
        ("gpt_oss", "mxfp4 --ignore *.0.*down_proj"),
        ("gpt_oss", "nvfp4 --ignore *gate_up_proj"),
        ("qwen3_moe", "mxfp8"),
        ("qwen3_moe", "fp8-block"),
        ("qwen3_moe", "mxfp4 --ignore *.0.*down_proj --ignore *.2.*experts.1.up_proj"),
    ],
)
def test_the_logits_are_those_of_the_dequantised_folder(cli, tmp_path, family, options):
    folder = save_model(tmp_path / "model", family)
    cli.succeed("quantize", folder, tmp_path / "small", "--format", *options.split())
    cli.succeed("check", tmp_path / "small")
    cli.succeed("dequantize", tmp_path / "small", tmp_path / "plain", "--dtype", "f32")
    traces = trace(
        tmp_path / "small", [PROMPT], tmp_path / "logits", "--device", "host", "--tokens", 2
    )
    assert_within_bf16_error(tmp_path / "plain", traces)
