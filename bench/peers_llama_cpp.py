"""llama.cpp, as a peer of the step suite, on random models of the same shapes and formats.

LLAMA_CPP names its source folder, with shared libraries and the CUDA backend in build/bin. Each
model is written to a temporary folder, of up to 19 GB.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from peer_timing import Row


def build_timer(source: Path, folder: Path) -> Path:
    timer, libraries = folder / "timer", source / "build/bin"
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-o", str(timer)]
    command += [str(Path(__file__).with_name("peer_llama_cpp.cc"))]
    command += [f"-I{source}/include", f"-I{source}/ggml/include"]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
    subprocess.run([*command, f'-DBACKENDS="{libraries}"'], check=True)
    return timer


def step_us(timer: Path, model: Path, device: str, rows: list[Row]) -> list[float]:
    """For each row, the faster of llama.cpp's two ways to end a step."""
    sizes = [str(row[key]) for row in rows for key in ("m", "context")]
    lines = subprocess.check_output([timer, model, device, *sizes], text=True).splitlines()
    times = [tuple(map(float, line.split())) for line in lines]
    for row, (copying, sampling) in zip(rows, times, strict=True):
        print(
            f"llama-cpp: {row['case']} {row['format']} at batch {row['m']}: "
            f"{copying:.0f} us to logits on the host, {sampling:.0f} us to a token",
            flush=True,
        )
    return [min(each) for each in times]


def add_peers(rows: list[Row]) -> None:
    if not os.environ.get("LLAMA_CPP"):
        print("llama-cpp: skipped, since LLAMA_CPP does not name its folder", flush=True)
        return
    source = Path(os.environ["LLAMA_CPP"]).resolve()
    if not (library := source / "build/bin/libllama.so").exists():
        raise SystemExit(f"LLAMA_CPP: expected a built llama.cpp, but there is no {library}")
    sys.path.insert(0, str(source / "gguf-py"))
    from peer_gguf import FORMATS, SHAPES, write_model

    with tempfile.TemporaryDirectory() as built:
        timer = build_timer(source, Path(built))
        for case, format in itertools.product(SHAPES, FORMATS):
            own = [row for row in rows if (row["case"], row["format"]) == (case, format)]
            if not own:
                continue
            with tempfile.TemporaryDirectory() as folder:
                model = write_model(Path(folder), SHAPES[case], format)
                for row, us in zip(own, step_us(timer, model, "CUDA0", own), strict=True):
                    row.setdefault("peers", {})["llama-cpp"] = us
