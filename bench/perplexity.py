"""A model's perplexity in the example decoder, as it is stored and quantised to each format.

It needs `make build`, the decoder, numpy and tokenizers 0.x.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

PROGRAMS = Path(__file__).parents[1] / "build" / "bin"
PASSAGE = Path(__file__).with_name("passage.txt")


def perplexity(programs: Path, folder: Path, ids: list[int], scratch: Path) -> float:
    """Of each token after the first, given all before it."""
    file = scratch / "logits"
    command = [str(programs / "example_decoder"), str(folder), "--tokens=1", f"--logits={file}"]
    prompt = " ".join(map(str, ids[:-1]))
    subprocess.run(command, input=prompt, text=True, stdout=subprocess.DEVNULL, check=True)
    logits = np.fromfile(file, np.float32).reshape(len(ids) - 1, -1)
    losses = [
        np.logaddexp.reduce(row.astype(np.float64)) - row[token]
        for row, token in zip(logits, ids[1:], strict=True)
    ]
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with plain weights and tokenizer.json")
    parser.add_argument("--text", type=Path, default=PASSAGE, help="its white space is evened out")
    parser.add_argument("--formats", nargs="*", default=["fp8", "nvfp4", "mxfp4"])
    parser.add_argument("--programs", type=Path, default=PROGRAMS, help="where the two are")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.model / "tokenizer.json"))
    text = " ".join(arguments.text.read_text("utf-8-sig").split())
    ids = tokenizer.encode(text).ids
    if len(ids) < 2:
        parser.error(f"expected at least 2 tokens, got {len(ids)}")
    print(f"{len(ids)} tokens")
    for name in ["stored", *arguments.formats]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.model
            if name != "stored":
                folder = Path(scratch) / name
                command = [arguments.programs / "sluice", "quantize", arguments.model, folder]
                subprocess.run([*command, "--format", name], stdout=subprocess.DEVNULL, check=True)
            value = perplexity(arguments.programs, folder, ids, Path(scratch))
            print(f"{name:10} {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
