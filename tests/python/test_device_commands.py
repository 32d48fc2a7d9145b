"""info, check and bench as a user runs them."""

import json

import pytest
from test_checkpoint_commands import save_random

SHAPES = {
    "model.layers.0.mlp.up_proj.weight": (40, 96),
    "model.layers.1.mlp.up_proj.weight": (40, 96),
    "model.layers.0.mlp.down_proj.weight": (24, 64),
}


@pytest.fixture
def gpu(cli):
    if "cuda:0" not in cli.succeed("info"):
        pytest.skip("this test needs a GPU")


@pytest.fixture(params=["nvfp4", "mxfp4"])
def quantised(request, cli, tmp_path):
    save_random(tmp_path / "plain.safetensors", SHAPES)
    cli.succeed(
        "quantize", tmp_path / "plain.safetensors", tmp_path / "q", "--format", request.param
    )
    return tmp_path / "q"


def test_info_names_the_compiler_and_its_cache(cli):
    lines = dict(line.split(maxsplit=1) for line in cli.succeed("info").splitlines())
    assert lines["NVRTC"].startswith("13.")
    assert {"Sluice", "Driver", "Cache", "host"} <= lines.keys()


def test_check_runs_each_distinct_layer_once(cli, quantised):
    report = cli.succeed("check", quantised, "--device", "host")
    assert "layers.0.mlp.up_proj" in report and "layers.1" not in report
    assert report.endswith("2 distinct layers within the bound\n")


def test_check_on_a_gpu_uses_its_kernels(gpu, cli, quantised):
    report = cli.succeed("check", quantised, "--device", "cuda:0")
    assert "reference" not in report
    assert report.endswith("2 distinct layers within the bound\n")


def test_check_fails_on_a_scale_that_is_nan(cli, quantised):
    path = quantised / "model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    scales = json.loads(data[8:start])["model.layers.0.mlp.down_proj.weight_scale"]
    data[start + scales["data_offsets"][0]] = 0xFF
    path.write_bytes(data)
    result = cli.run("check", quantised, "--device", "host")
    assert result.returncode == 1
    assert "down_proj: its weights or scales give NaN" in result.stderr


def test_the_version_is_that_of_info(cli):
    assert cli.succeed("info").startswith("Sluice   " + cli.succeed("--version"))


def test_a_mistyped_or_missing_command_is_named(cli):
    assert "quantise" in cli.fail("quantise", "model", "out")
    assert "A subcommand is required" in cli.fail()


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:0x"])
def test_a_bad_device_is_named(cli, device):
    assert f"expected host or cuda:N, got {device}" in cli.fail("bench", "--device", device)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "4096"], "--shape"),
        (["--shape", "0,64"], "--shape"),
        (["--shape", "64x64"], "with commas between them, got 64x64"),
        (["--rows", "-1"], "--rows"),
        (["--format", "fp5"], "--format"),
        (["--json", "missing/out.json"], "cannot write to missing/out.json"),
        (["--device", "host"], "expected a GPU"),
    ],
)
@pytest.mark.parametrize("command", ["linear", "tune"])
def test_bench_refuses_bad_options(cli, tmp_path, command, arguments, cause):
    assert cause in cli.fail("bench", command, *arguments, cwd=tmp_path)


def test_bench_writes_one_row_for_one_case(gpu, cli, tmp_path):
    path = tmp_path / "out.json"
    case = ["--format", "mxfp4", "--shape", "1000,576", "--rows", "3"]
    cli.succeed("bench", "linear", *case, "--json", path)
    (row,) = json.loads(path.read_text())["rows"]
    expected = {"suite": "linear", "format": "mxfp4", "m": 3, "n": 1000, "k": 576}
    assert expected.items() <= row.items()
    assert {"us", "floor_us", "roof_us", "peers"} <= row.keys()


def test_a_bench_that_ends_early_keeps_its_rows(gpu, cli, tmp_path):
    path = tmp_path / "out.json"
    case = ["--format", "bf16,int4", "--shape", "64,36", "--rows", "1"]
    assert cli.run("bench", "linear", *case, "--json", path).returncode == 1
    assert [row["format"] for row in json.loads(path.read_text())["rows"]] == ["bf16"]


def test_tune_prints_the_fit_that_its_file_gives(gpu, cli, tmp_path):
    path = tmp_path / "sweep.json"
    case = ["--format", "bf16", "--shape", "4096,4096", "--rows", "1", "--portable"]
    printed = cli.succeed("bench", "tune", *case, "--json", path)
    assert printed.endswith(cli.succeed("bench", "fit", path))


def test_fit_prints_the_regret_of_the_models_choice(cli, tmp_path):
    problem = {"suite": "tune", "format": "bf16", "m": 1, "n": 4096, "k": 4096, "chunks": 64}
    tile = {"tile_bytes": 2048, "promotes": False, "block_scales": False, "tile_m": 1}
    warps = {"warps_n": 2, "tiles_per_warp": 1, "warps_k": 4, "chunks_per_warp": 1}
    row = {
        **problem,
        **tile,
        **warps,
        "sms": 132,
        "engine": 1,
        "multicasts": False,
        "cluster": 1,
        "stages": 4,
    }
    # Today's constants prefer two blocks on an SM, which these times contradict.
    rows = [{**row, "tail_split": 1, "blocks_per_sm": n, "us": us} for n, us in [(1, 8), (2, 10)]]
    path = tmp_path / "sweep.json"
    path.write_text(json.dumps({"rows": rows}))
    printed = cli.succeed("bench", "fit", path)
    assert ["mean", "regret,", "%", "25", "0"] in map(str.split, printed.splitlines())

    path.write_text(json.dumps({"rows": []}))
    assert "expected rows of `sluice bench tune`" in cli.fail("bench", "fit", path)
