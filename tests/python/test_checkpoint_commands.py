"""inspect, quantize and dequantize as a user runs them. Needs only pytest and NumPy."""

import json
import math
import os
import pty
import re
import resource
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8-block", "fp8"]


def write_header(file, shapes):
    """Starts a safetensors file of f32 tensors, and returns the size of their data."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    file.write(struct.pack("<Q", len(header)) + header)
    return end


def save_random(path, shapes):
    generator = np.random.default_rng(0)
    tensors = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    with path.open("wb") as file:
        write_header(file, shapes)
        for tensor in tensors.values():
            file.write(tensor.tobytes())
    return tensors


def save_zeros(path, layers):
    """A sparse file with 64 MiB for each layer."""
    with path.open("wb") as file:
        size = write_header(file, {f"{layer}.weight": (4096, 4096) for layer in layers})
        file.truncate(file.tell() + size)
    return path


def load_f32(path):
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:start])
    del entries["__metadata__"]
    assert {entry["dtype"] for entry in entries.values()} == {"F32"}
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], np.float32).reshape(
            entry["shape"]
        )
        for name, entry in entries.items()
    }


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


SHAPES = {
    "model.embed_tokens.weight": (10, 64),
    "model.layers.0.up_proj.weight": (33, 64),
    "model.layers.0.up_proj.bias": (33,),
    "model.layers.1.up_proj.weight": (33, 64),
}
# Python writes the infinity as a bare word, which is not JSON.
CONFIG = {"dtype": "float32", "limit": [0.0, math.inf], "note": 'é "NaN" Infinity'}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    save_random(folder / "model.safetensors", SHAPES)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("fmt", FORMATS)
def test_round_trip_changes_only_the_linear_weights(cli, model, out, tmp_path, fmt):
    original = save_random(model / "model.safetensors", SHAPES)
    assert "Quantised 2 layers" in cli.succeed("quantize", model, out, "--format", fmt)
    cli.succeed("dequantize", out, tmp_path / "back", "--dtype", "f32")
    restored = load_f32(tmp_path / "back/model.safetensors")
    assert restored.keys() == original.keys()
    for name, tensor in restored.items():
        error = relative_error(tensor, original[name])
        bound = 0.03 if "fp8" in fmt else 0.13
        assert 0 < error < bound if name.endswith("up_proj.weight") else error == 0
    assert json.loads((tmp_path / "back/config.json").read_text()) == CONFIG


def test_blocks_span_the_bands_of_a_large_layer(cli, tmp_path, out):
    source = tmp_path / "w.safetensors"
    weight = save_random(source, {"a.weight": (700, 5000)})["a.weight"]
    cli.succeed("quantize", source, out, "--format", "fp8-block")
    cli.succeed("dequantize", out, tmp_path / "back", "--dtype", "f32")
    restored = load_f32(tmp_path / "back/model.safetensors")["a.weight"]
    for block in np.s_[:128, :128], np.s_[384:512, 128:256], np.s_[640:, 4992:]:
        assert np.abs(restored[block]).max() == pytest.approx(np.abs(weight[block]).max())
    assert relative_error(restored, weight) < 0.03


def test_inspect_describes_layers(cli, model, out):
    cli.succeed("quantize", model, out, "--format", "mxfp4")
    rows = [" ".join(line.split()) for line in cli.succeed("inspect", out).splitlines()]
    assert "model.layers.*.up_proj mxfp4 33 x 64 2 2.24 kB" in rows
    report = json.loads(cli.succeed("inspect", out, "--json"))
    assert report["scheme"] == "compressed-tensors"
    assert report["parameters"] == sum(map(math.prod, SHAPES.values()))
    assert report["size_bytes"] == sum(tensor["size_bytes"] for tensor in report["tensors"])
    assert [matrix["format"] for matrix in report["matrices"]] == ["f32", "mxfp4", "mxfp4"]


def test_side_files_are_copied_but_not_other_weights(cli, model, out, tmp_path):
    (tmp_path / "blob").write_text("tokens" * 300_000)
    (model / "tokenizer.json").symlink_to(tmp_path / "blob")
    for name in ["pytorch_model.bin", ".gitattributes", "empty.py"]:
        (model / name).touch()
    cli.succeed("quantize", model, out, "--format", "nvfp4")
    assert listing(out) == ["config.json", "empty.py", "model.safetensors", "tokenizer.json"]
    assert not (out / "tokenizer.json").is_symlink()
    assert (out / "tokenizer.json").read_text() == "tokens" * 300_000


def test_a_bare_file_gets_a_config_and_none_of_its_neighbours(cli, model, out):
    (model / "notes.txt").touch()
    (model / "model.safetensors").rename(model / "w.safetensors")
    cli.succeed("quantize", "w.safetensors", f"{out}/", "--format", "NVFP4", cwd=model)
    assert listing(out) == ["config.json", "model.safetensors"]
    assert list(json.loads((out / "config.json").read_text())) == ["quantization_config"]


def test_conv1d_is_quantised_along_its_inputs(cli, model, out, tmp_path):
    original = save_random(model / "model.safetensors", {"h.0.mlp.c_fc.weight": (32, 50)})
    (model / "config.json").write_text('{"model_type": "gpt2"}')
    assert "Conv1D" in cli.succeed("quantize", model, out, "--format", "nvfp4")
    assert json.loads(cli.succeed("inspect", out, "--json"))["matrices"][0]["shape"] == [50, 32]
    cli.succeed("dequantize", out, tmp_path / "back", "--dtype", "f32")
    restored = load_f32(tmp_path / "back/model.safetensors")
    assert relative_error(restored["h.0.mlp.c_fc.weight"], original["h.0.mlp.c_fc.weight"]) < 0.13


def test_says_when_most_of_a_model_stays_plain(cli, model, out):
    save_random(model / "model.safetensors", {"a.weight": (8, 32), "mixer.table": (3, 8, 32)})
    printed = cli.succeed("quantize", model, out, "--format", "nvfp4")
    assert "25.0% of the parameters: most of the model is NOT quantised" in printed
    assert "Kept (not known as a linear layer or as experts): mixer.table" in printed


def test_a_layers_name_stays_text_in_the_ignore_list(cli, model, out):
    layers = ["a.(b+", "a.bb", "x.fc", "y.x.fc", "re:a"]
    save_random(model / "model.safetensors", {f"{name}.weight": (1, 32) for name in layers})
    patterns = ["--ignore", "*+", "--ignore", "x.fc", "--ignore", "re:a"]
    cli.succeed("quantize", model, out, "--format", "fp8", *patterns)
    entries = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]

    def is_ignored(name):
        return any(re.match(e[3:], name) if e.startswith("re:") else e == name for e in entries)

    assert list(filter(is_ignored, layers)) == ["a.(b+", "x.fc", "re:a"]


def test_refuses_to_overwrite(cli, model, out):
    out.mkdir()
    (out / "mine").write_text("kept")
    assert "holds 'mine'" in cli.fail("quantize", model, out, "--format", "nvfp4")
    assert "got a file" in cli.fail("dequantize", model, out / "mine")
    assert "holds the input" in cli.fail("dequantize", model, model / ".")
    assert listing(out) == ["mine"]
    assert (out / "mine").read_text() == "kept"
    assert listing(model) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--format", "int3"], "int3"),
        ([], "--format is required"),
        (["--format", "nvfp4", "--ignore", "up_proj"], "no layer matches 'up_proj'"),
        (["--format", "nvfp4", "--ignore", "*.0.*", "--ignore", "*.1.*"], "no layer to quantise"),
    ],
)
def test_refuses_bad_options(cli, model, out, options, cause):
    assert cause in cli.fail("quantize", model, out, *options)
    assert not out.exists()


def test_refuses_to_quantise_twice(cli, model, out, tmp_path):
    cli.succeed("quantize", model, out, "--format", "nvfp4")
    assert "already quantised" in cli.fail("quantize", out, tmp_path / "x", "--format", "mxfp4")


def test_a_truncated_file_is_named(cli, model, out):
    os.truncate(model / "model.safetensors", 2000)
    assert "model.safetensors: truncated" in cli.fail("inspect", model)
    assert "model.safetensors: truncated" in cli.fail("dequantize", model, out)
    assert not out.exists()


def test_a_failed_write_leaves_nothing(cli, model, out):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    message = cli.fail("quantize", model, out, "--format", "nvfp4", preexec_fn=limit_file_size)
    assert "out/model.safetensors: cannot write" in message
    assert not out.exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_erases_the_bar_and_leaves_nothing(cli, tmp_path, out, stop):
    source = save_zeros(tmp_path / "w.safetensors", range(256))
    terminal, stderr = pty.openpty()
    command = [cli.path, "quantize", source, out, "--format", "mxfp4"]
    with subprocess.Popen(command, stderr=stderr) as process:
        os.close(stderr)
        shown = os.read(terminal, 4096)
        assert b"Quantising [" in shown
        process.send_signal(stop)
        while not shown.endswith(b"\n"):
            shown += os.read(terminal, 4096)
    os.close(terminal)
    assert process.returncode == 1
    assert shown.endswith(b"\r\x1b[Ksluice: interrupted; nothing was written\r\n")
    assert not out.exists()


def peak_mib(cli, *arguments):
    # A child's peak starts from its parent's size, so the parent has to be small.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, cli.path, *arguments]))
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def test_memory_does_not_grow_with_the_model(cli, tmp_path, out, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0")  # Or it holds on to freed memory.
    source = save_zeros(tmp_path / "w.safetensors", ["embed", "a", "b"])
    assert peak_mib(cli, "quantize", source, out, "--format", "nvfp4") < 64
    assert peak_mib(cli, "dequantize", out, tmp_path / "back") < 64
