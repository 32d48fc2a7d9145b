"""Answers a prompt with the example decoder. It needs tokenizers 0.x and jinja2.

Options that are not listed, such as --tokens and --temperature, go to the decoder.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

DECODER = Path(__file__).parents[2] / "build" / "bin" / "example_decoder"
INDEX = "model.safetensors.index.json"
OPTIONAL_FILES = [
    INDEX,
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
]


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def find_model(name: str) -> Path:
    """A folder as it is, or else a model of the Hugging Face Hub, through its cache."""
    if Path(name).is_dir():
        return Path(name)
    folder = Path(hf_hub_download(name, "config.json")).parent
    for file in OPTIONAL_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file)
    shards = set(read_json(folder / INDEX).get("weight_map", {}).values())
    for file in ["tokenizer.json", *(shards or ["model.safetensors"])]:
        hf_hub_download(name, file)
    return folder


def as_chat(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's turn, if the model has a template for that."""
    settings = read_json(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    if not template:
        return None
    special_tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and value
    }
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        strftime_now=time.strftime,
        **special_tokens,
    )


def stop_ids(folder: Path) -> set[int]:
    stops: set[int] = set()
    for file in "config.json", "generation_config.json":
        ids = read_json(folder / file).get("eos_token_id")
        stops.update([ids] if isinstance(ids, int) else ids or [])
    return stops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument("--decoder", type=Path, default=DECODER, help="the program")
    arguments, options = parser.parse_known_args()

    folder = find_model(arguments.model)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    chat = None if arguments.raw else as_chat(folder, arguments.prompt)
    ids = tokenizer.encode(chat or arguments.prompt, add_special_tokens=chat is None).ids
    stops = stop_ids(folder)

    command = [arguments.decoder, folder, *(f"--stop={stop}" for stop in stops), *options]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as decoder:
        assert decoder.stdin and decoder.stdout
        with contextlib.suppress(BrokenPipeError), decoder.stdin:  # It has said why it left.
            print(*ids, file=decoder.stdin)
        text = DecodeStream()
        for token in map(int, decoder.stdout):
            if token not in stops:
                print(text.step(tokenizer, token) or "", end="", flush=True)
    return decoder.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError, TemplateError) as error:
        sys.exit(f"chat.py: {error}")
