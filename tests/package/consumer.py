"""Runs where only Sluice and its requirements are installed, and must find CUDA among them."""

import importlib.metadata
import sys
from pathlib import Path

import sluice

assert sluice.__file__.startswith(sys.prefix)
assert sluice.__version__ == importlib.metadata.version("sluice-cuda")
assert "torch" not in sys.modules

text = "#include <cuda_bf16.h>\n#include <cuda/std/bit>\n#include <mma.h>\n__global__ void f() {}"
binary = sluice.Compiler(max_cache_bytes=0).compile("sm_90a", text=text)
maps = Path("/proc/self/maps").read_text().splitlines()
(nvrtc,) = {line.split(maxsplit=5)[5] for line in maps if "libnvrtc.so" in line}
assert nvrtc.startswith(sys.prefix)
print(f"Sluice {sluice.__version__}: a cubin of {len(binary.image)} bytes from {nvrtc}")
