"""Adds the peers that live in Python to a file that `sluice bench --json` wrote.

Run it on the same GPU, straight after the benchmark. It needs torch, and the packages of the peers
that it times: humming-kernels, flashinfer-python, fa3-fwd, sgl-flash-mla, sgl-deep-gemm, fla-core.
llama.cpp is timed if LLAMA_CPP names its folder: see peers_llama_cpp.py.
"""

import argparse
import importlib
import json
from pathlib import Path

import torch

# Each peers_NAME has add_peers(rows), and is imported only for a file with rows of its suites.
MODULES = {
    "linear": ["linear"],
    "moe": ["moe"],
    "deep_gemm": ["linear", "moe"],
    "attention": ["decode", "prefill"],
    "flashinfer": ["decode"],
    "flash_attention_3": ["prefill"],
    "flash_mla": ["mla", "sparse"],
    "indexer": ["sparse"],
    "recurrent": ["recurrent"],
    "sample": ["sample"],
    "step": ["step"],
    "llama_cpp": ["step"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="read and rewritten")
    parser.add_argument("--only", nargs="+", choices=MODULES, default=list(MODULES))
    arguments = parser.parse_args()
    path = arguments.file
    results = json.loads(path.read_bytes())
    if results["device"] != torch.cuda.get_device_name():
        raise SystemExit(f"{path} is from an {results['device']}, not from this GPU")

    for name in arguments.only:
        if rows := [row for row in results["rows"] if row["suite"] in MODULES[name]]:
            try:
                importlib.import_module(f"peers_{name}").add_peers(rows)
            finally:
                path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
