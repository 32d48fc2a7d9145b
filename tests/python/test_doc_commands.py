"""The `sluice` commands in the docs run in their order, on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers", reason="needs the transformers package")

ROOT = Path(__file__).parents[2]


def commands(page):
    """But for benchmarks, which need a GPU and minutes."""
    lines = re.findall(r"^sluice (?!bench)(.*)", page.read_text(), re.M)
    return [shlex.split(re.sub(r"[\[\]]", "", line), comments=True) for line in lines]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if commands(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_succeed(cli, page, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    for name in ("MODEL", "smol", "SmolLM2-135M-Instruct"):
        model.save_pretrained(tmp_path / name)
    for command in commands(page):
        result = cli.run(*command, cwd=tmp_path)
        assert result.returncode == 0, (command, result.stderr)
