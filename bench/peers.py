"""Adds the peers that live in Python to a file that `sluice bench --json` wrote.

Run it on the same card, straight after the benchmark. It needs torch and humming-kernels.
"""

import argparse
import importlib
import json
from pathlib import Path

import torch

# Each has add_peers(rows), and is imported only for a file with rows of its suites.
MODULES = {
    "peers_linear": ["linear"],
    "peers_moe": ["moe"],
    "peers_attention": ["decode", "prefill"],
    "peers_step": ["step"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="read and rewritten")
    path = parser.parse_args().file
    results = json.loads(path.read_bytes())
    if results["device"] != torch.cuda.get_device_name():
        raise SystemExit(f"{path} is from an {results['device']}, not from this card")

    for module, suites in MODULES.items():
        if rows := [row for row in results["rows"] if row["suite"] in suites]:
            try:
                importlib.import_module(module).add_peers(rows)
            finally:
                path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
