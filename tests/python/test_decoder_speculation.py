"""The example decoder with a draft model."""

import collections
import functools
import re
import shutil

import pytest
from decoder_models import edit_config, edit_tensors, save_model
from decoder_support import DEVICES, generate, load, run, tokens_in, torch

PROMPTS = [[(5 * i * i + length) % 307 for i in range(length)] for length in (19, 4, 1)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's model, with any changes to its settings. Each is saved once."""
    return functools.cache(
        lambda family, **settings: save_model(tmp_path_factory.mktemp(family), family, **settings)
    )


def perturbed(source, folder, noise):
    def edit(tensors):
        torch.manual_seed(1)
        for values in tensors.values():
            values += noise * values.std(correction=0) * torch.randn_like(values)

    edit_tensors(shutil.copytree(source, folder), edit)
    return folder


def speculate(target, draft, prompts, *options):
    """Each prompt's new tokens, and the share of drafts that were accepted."""
    result = run(target, prompts, "--draft", draft, *options)
    return tokens_in(result), float(re.search(r"(\S+)% of drafts", result.stderr)[1]) / 100


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_tokens_are_the_same_however_good_the_draft_is(device, saved, tmp_path):
    target, options = saved("qwen3"), ("--device", device, "--tokens", 13)
    expected = generate(target, PROMPTS, "--batch-invariant", *options)
    assert speculate(target, target, PROMPTS, *options) == (expected, 1)
    for draft, drafts, least, most in [
        (perturbed(target, tmp_path / "near", 0.05), 3, 0.2, 0.9),
        (saved("llama"), 1, 0, 0.1),
    ]:
        tokens, share = speculate(target, draft, PROMPTS, "--draft-tokens", drafts, *options)
        assert tokens == expected
        assert least <= share <= most


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v32", "deepseek_v3", "gemma4"])
def test_windows_latents_and_shared_caches_give_drafts_back(family, device, saved, tmp_path):
    target, options = saved(family), ("--device", device, "--tokens", 14)
    draft = perturbed(target, tmp_path / "near", 0.1)
    tokens, share = speculate(target, draft, PROMPTS[:1], "--draft-tokens", 2, *options)
    assert tokens == generate(target, PROMPTS[:1], "--batch-invariant", *options)
    assert 0 < share < 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_stop_among_accepted_drafts_ends_only_its_sequence(device, saved):
    target, options = saved("qwen3"), ("--device", device, "--tokens", 7)
    stop = generate(target, PROMPTS, "--batch-invariant", *options)[0][2]
    expected = generate(target, PROMPTS, "--batch-invariant", "--stop", stop, *options)
    assert expected[0][3] == -1 != expected[1][-1]
    assert speculate(target, target, PROMPTS, "--stop", stop, *options)[0] == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_fast_sequence_stays_in_its_context_while_a_slow_one_catches_up(device, saved, tmp_path):
    """The draft model is the target, but for its embedding of the slow sequence's tokens."""
    target, options = saved("qwen3"), ("--device", device, "--tokens", 11)
    fast, slow = expected = generate(target, PROMPTS[:2], "--batch-invariant", *options)
    spoilt = list({*PROMPTS[1], *slow} - {*PROMPTS[0], *fast})

    def edit(tensors):
        tensors["model.embed_tokens.weight"][spoilt] *= -1

    edit_tensors(draft := shutil.copytree(target, tmp_path / "draft"), edit)
    tokens, share = speculate(target, draft, PROMPTS[:2], "--draft-tokens", 9, *options)
    assert tokens == expected
    assert 0.09 < share < 0.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padded_model", ["target", "draft"])
def test_vocabularies_may_differ_by_padding(padded_model, device, saved, tmp_path):
    """The padding's logits are large, so it is often the likeliest token."""
    plain = saved("llama")
    padded = shutil.copytree(plain, tmp_path / "padded")

    def pad(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = torch.cat([table, -1.5 * table[:13]])

    edit_tensors(padded, pad)
    edit_config(padded, lambda config: config.update(vocab_size=320))
    target, draft = (padded, plain) if padded_model == "target" else (plain, padded)
    prompts = [*PROMPTS, [319 if target is padded else 306] * 2]
    options = ("--device", device, "--tokens", 12)
    tokens, share = speculate(target, draft, prompts, *options)
    assert tokens == generate(target, prompts, "--batch-invariant", *options)
    assert share > 0.2 if target is padded else share == 1
    assert (max(map(max, tokens)) >= 307) == (target is padded)


@pytest.mark.parametrize("device", DEVICES)
def test_sampled_pairs_of_tokens_have_the_targets_distribution(device, saved, tmp_path):
    target, count = saved("llama", num_hidden_layers=1), 200
    draft = perturbed(target, tmp_path / "near", 0.2)
    options = ("--device", device, "--tokens", 2, "--temperature", 1, "--top-k", 3)
    tokens, share = speculate(target, draft, [[7]] * count, "--draft-tokens", 1, *options)
    assert 0.2 < share < 0.9
    model = load(target, torch.float32)

    def distribution(*prompt):
        logits, ids = model(torch.tensor([prompt])).logits[0, -1].topk(3)
        return zip(ids.tolist(), logits.softmax(0).tolist(), strict=True)

    expected = {
        (first, second): count * p * q
        for first, p in distribution(7)
        for second, q in distribution(7, first)
    }
    seen = collections.Counter(map(tuple, tokens))
    assert seen.keys() <= expected.keys()
    # Chi-squared with 8 degrees of freedom passes 26.1 once in 1,000 seeds.
    assert sum((seen[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 26.1
    # Were the drafts' probabilities left out, an equal draft would often be rejected.
    assert speculate(target, target, [[7]] * 8, *options)[1] == 1


def test_what_cannot_be_drafted_is_named(saved):
    llama, hybrid = saved("llama"), saved("qwen3_5")
    for target, draft, text in [
        (llama, saved("llama", vocab_size=400), "vocabulary of 307 tokens, give or take padding"),
        (llama, hybrid, "--draft: expected two models with no recurrent layers"),
        (hybrid, llama, "--draft: expected two models with no recurrent layers"),
    ]:
        result = run(target, PROMPTS, "--draft", draft)
        assert (result.returncode, result.stdout) == (1, "")
        assert text in result.stderr
