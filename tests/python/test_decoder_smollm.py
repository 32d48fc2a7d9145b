"""The example decoder on a trained model: downloaded, or in the folder SLUICE_SMOLLM."""

import os
import runpy
import subprocess
import sys

import pytest
from decoder_support import DECODER, ROOT, assert_within_bf16_error, trace, transformers

CHAT = ROOT / "examples" / "decoder" / "chat.py"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def folder():
    name = os.environ.get("SLUICE_SMOLLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        return runpy.run_path(CHAT)["find_model"](name)
    except OSError as error:
        pytest.skip(f"this test needs {name}: {error}")


def test_logits_are_those_of_transformers(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("A sluice is a gate that lets water through a dam or into a canal. It")
    options = ("--chunk", 10, "--tokens", 3)
    traces = trace(folder, [prompt.input_ids], tmp_path / "logits", *options)
    assert_within_bf16_error(folder, traces)


def test_a_question_is_put_as_transformers_puts_it_and_answered(folder):
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": QUESTION}], tokenize=False, add_generation_prompt=True
    )
    assert runpy.run_path(CHAT)["as_chat"](folder, QUESTION) == expected
    command = [sys.executable, CHAT, folder, QUESTION, "--decoder", DECODER, "--tokens", "7"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris."), (
        result.stderr
    )
