"""chat.py renders chat templates as transformers does."""

import json
import runpy

import pytest
from decoder_support import ROOT, transformers
from jinja2 import TemplateError
from tokenizers import Tokenizer, models

PROMPT = "Is 1 < 2 & 'é' a letter?"
chat = runpy.run_path(ROOT / "examples" / "decoder" / "chat.py")
as_chat = chat["as_chat"]


@pytest.fixture
def folder_with(tmp_path):
    def write(template, **settings):
        Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return tmp_path

    return write


def as_transformers_renders(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": PROMPT}], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% set a = 1 %}\n {% generation %}\n{% set a = 2 %}{{ a }} {%- endgeneration %}\n{{ a }}",
        "{{ tools is not none }} {{ tools is defined }} {{ documents is none }}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{{ strftime_now('%Y%z') }} {{ dict.fromkeys('ab') }} {{ namespace(a=1).a }}",
        "{% for each in 'abc' %}{{ each }}{% break %}{% endfor %}",
        [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}],
    ],
)
def test_tags_filters_and_globals(template, folder_with):
    folder = folder_with(template)
    assert as_chat(folder, PROMPT) == as_transformers_renders(folder)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, "<m>|<e>|<i>|"), ({"added_tokens_decoder": {}}, "<s>|<e>|<i>|")]
)
def test_special_tokens(settings, expected, folder_with):
    folder = folder_with(
        "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ add_bos_token }}",
        bos_token="<s>",
        eos_token={"__type": "AddedToken", "content": "<e>"},
        extra_special_tokens={"image_token": "<i>"},
        add_bos_token=True,
        **settings,
    )
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<m>"}}')
    assert as_chat(folder, PROMPT) == as_transformers_renders(folder) == expected


def test_what_cannot_be_rendered_says_why(folder_with):
    with pytest.raises(TemplateError, match="A system turn comes first"):
        as_chat(folder_with("{{ raise_exception('A system turn comes first') }}"), PROMPT)
    with pytest.raises(ValueError, match="expected one named default"):
        as_chat(folder_with([{"name": "rag", "template": "a"}]), PROMPT)


def test_a_missing_folder_is_not_taken_for_a_name_on_the_hub():
    with pytest.raises(ValueError, match="a model's folder, or its name on the Hub, got ./absent"):
        chat["find_model"]("./absent")


def test_a_multimodal_model_stops_at_the_end_of_its_text_model(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 4}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert chat["stop_ids"](tmp_path) == {4, 5, 6}
