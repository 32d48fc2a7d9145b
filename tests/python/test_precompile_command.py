"""`sluice precompile` fills a cache with no GPU."""

import os

import pytest
from decoder_models import save_model
from decoder_support import generate, needs_gpu, torch


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_run_compiles_nothing(cli, cache, tmp_path):
    folder = save_model(tmp_path / "model", "llama")
    command = ("precompile", folder, "--gpu", "H100", "--chunk", 1)
    first = cli.succeed(*command)
    assert f"Compiled {len(os.listdir(cache))} kernels for sm_90a" in first
    assert "Compiled 0 kernels for sm_90a, since all were cached" in cli.succeed(*command)
    assert "for sm_90a" in cli.succeed(*command, "--by-matrix")
    assert "h200" in cli.fail("precompile", folder, "--gpu", "h300")


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_decoder_then_compiles_nothing(cli, cache, tmp_path, monkeypatch, family):
    gpu = torch.cuda.get_device_properties(0)
    if gpu.major != 9:
        pytest.skip("this test needs a Hopper GPU")
    folder = save_model(tmp_path / "model", family)
    limits = ("--chunk", 4, "--context", 8, "--sms", gpu.multi_processor_count)
    cli.succeed("precompile", folder, "--gpu", "h100", *limits)
    entries = set(os.listdir(cache))
    monkeypatch.setenv("SLUICE_BACKGROUND_COMPILE", "0")
    generate(folder, [[1, 2, 3, 4]], "--chunk", 4, "--tokens", 4)
    assert set(os.listdir(cache)) == entries
