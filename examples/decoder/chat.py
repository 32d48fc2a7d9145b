"""Answers a prompt with the example decoder. It needs tokenizers 0.x and jinja2.

Options that are not listed, such as --tokens and --temperature, go to the decoder.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

DECODER = Path(__file__).parents[2] / "build" / "bin" / "example_decoder"
INDEX = "model.safetensors.index.json"
OPTIONAL_FILES = [
    INDEX,
    "tokenizer_config.json",
    "special_tokens_map.json",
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
    if Path(name).exists() or name.startswith(("/", ".", "~")):
        raise ValueError(f"expected a model's folder, or its name on the Hub, got {name}")
    folder = Path(hf_hub_download(name, "config.json")).parent
    for file in OPTIONAL_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file)
    shards = set(read_json(folder / INDEX).get("weight_map", {}).values())
    for file in ["tokenizer.json", *(shards or ["model.safetensors"])]:
        hf_hub_download(name, file)
    return folder


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts the keys and escapes for HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def reject_chat(message: str) -> NoReturn:
    raise TemplateError(f"the chat template says: {message}")


def special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By the names that templates know them by, such as bos_token."""
    if "added_tokens_decoder" not in settings:  # Older tokenizers kept them in a file of their own.
        settings = settings | read_json(folder / "special_tokens_map.json")
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in "extra_special_tokens", "model_specific_special_tokens":
        if isinstance(settings.get(key), dict):
            tokens |= settings[key]
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in tokens.items()
        if isinstance(value, str | dict)
    }


def as_chat(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's turn, as transformers renders it, if the model has a template."""
    settings = read_json(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
    if not template:
        return None
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        if "default" not in template:
            raise ValueError(f"chat_template: expected one named default, got {list(template)}")
        template = template["default"]
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": prompt}],
        tools=None,
        documents=None,
        add_generation_prompt=True,
        raise_exception=reject_chat,
        strftime_now=lambda format: datetime.now().strftime(format),
        **special_tokens(folder, settings),
    )


def stop_ids(folder: Path) -> set[int]:
    stops: set[int] = set()
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    for settings in config, config.get("text_config") or {}, generation:
        ids = settings.get("eos_token_id")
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
