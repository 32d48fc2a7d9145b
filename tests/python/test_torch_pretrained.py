"""from_pretrained gives the logits of the dequantised folder in plain transformers."""

import copy
import gc
import json
import os
import re
from pathlib import Path

import pytest
from api_support import refused, sluice, torch
from pretrained_support import (
    MODELS,
    NAMED,
    TOKENS,
    assert_logits_of,
    dequantized,
    formats_in,
    load,
    load_plain,
    model_saver,
    quantized,
    transformers,
)
from torch_support import QUANTIZED, assert_near, int4_parts, operator_calls, st

safetensors = pytest.importorskip("safetensors.torch")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return model_saver(tmp_path_factory)


@pytest.mark.parametrize(
    ("kind", "format_"),
    [
        *[(kind, "nvfp4") for kind in MODELS],
        *[(kind, each) for kind in ("qwen3_moe", "gpt_oss") for each in QUANTIZED[1:]],
    ],
)
def test_a_quantised_folder(device, saved, tmp_path, kind, format_):
    folder = quantized(saved(kind), tmp_path, format_)
    model = load(folder, device, kind=kind)
    assert format_ in formats_in(model)
    stacks = [x for x in model.parameters() if x.dim() == 3 and x.shape[1] > 1]
    assert kind in NAMED or not stacks
    assert_logits_of(model, dequantized(folder))


@pytest.mark.parametrize("kind", MODELS)
def test_a_plain_folder(device, saved, kind):
    model = load(saved(kind), device, kind=kind)
    assert formats_in(model) == {"bf16"}
    assert_logits_of(model, saved(kind))


@pytest.mark.parametrize(
    ("kind", "format_"), [("llama", "nvfp4"), ("gpt2", "mxfp8"), ("mixtral", "mxfp4")]
)
def test_quantising_while_loading_or_later_is_as_the_command(
    device, saved, tmp_path, kind, format_
):
    stored = load(quantized(saved(kind), tmp_path, format_), device)
    expected, tokens = stored.state_dict(), TOKENS.to(device)
    later = st.quantize_(load_plain(saved(kind), torch.bfloat16).to(device), format_)
    for model in (load(saved(kind), device, format_), later):
        state = model.state_dict()
        assert state.keys() == expected.keys()
        for name, tensor in state.items():
            assert torch.equal(tensor.cpu().float(), expected[name].cpu().float()), name
        assert_near(model(tokens).logits, stored(tokens).logits, 0.02)
        with pytest.raises(ValueError, match="not serializable"):
            model.save_pretrained(tmp_path / "saved")


def test_a_refusal_to_save_says_how_to_write_a_folder(saved, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    with pytest.raises(ValueError, match="warnings from the logger"):
        load(saved("gpt2"), "cpu", "nvfp4").save_pretrained(tmp_path)
    assert "sluice.quantize_checkpoint" in caplog.text


@pytest.mark.parametrize("format_", ["NVFP4", "int4"])
def test_a_refused_format_is_offered_only_those_that_work(saved, format_):
    with pytest.raises(sluice.Error, match=f"expected one of (?!.*int4,).*, got {format_}"):
        load(saved("gpt2"), "cpu", format_)


@pytest.mark.parametrize("format_", [None, "nvfp4"])
def test_a_plain_models_state_dict_loads_even_with_transposed_weights(saved, format_):
    model = load(saved("gpt2"), "cpu", format_)
    before = model(TOKENS).logits
    for source in (load_plain(saved("gpt2"), torch.bfloat16), model):
        model.load_state_dict(source.state_dict())
        assert torch.equal(model(TOKENS).logits, before)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_loading_needs_little_more_memory_than_the_packed_model(cuda, tmp_path, kind):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 4096, "head_dim": 128}
    sizes |= {"num_hidden_layers": 4, "moe_intermediate_size": 512, "num_experts": 16}
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | sizes)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load(tmp_path, "cuda", "nvfp4")
    size = sum(each.nbytes for each in [*model.parameters(), *model.buffers()])
    assert torch.cuda.max_memory_allocated() - before <= 1.15 * size


def test_ignored_layers_and_banks_are_not_quantised(saved):
    model = load(saved("qwen3_moe"), "cpu", "fp8", ignore=["*.down_proj", "*.0.self_attn.*"])
    first, second = model.model.layers
    assert type(first.self_attn.q_proj) is torch.nn.Linear
    assert (second.self_attn.q_proj.format, second.mlp.experts.format) == ("fp8", "fp8/bf16")
    assert model.sluice_kept["lm_head"] == "output head"


def test_rows_that_transformers_moves_are_followed_and_other_changes_are_named():
    from sluice.torch._traced import Sources, Traced

    stored = [st.quantize(torch.randn(256, 128) * 10**i, "fp8-block", span="block") for i in (0, 1)]
    sources, values = Sources(), [st.dequantize(each) for each in stored]
    traced = [sources.add(str(i), x.shape, lambda x=x: x) for i, x in enumerate(stored)]
    for move in (
        lambda a, b: torch.cat([a, b]).split([200, 312])[1],
        lambda a, b: a.view(4, 32, 2, 128).transpose(1, 2).reshape(256, 128),
        lambda a, b: torch.stack([a.T, b.T]).contiguous()[1].T[128:],
    ):
        moved = torch.cat([st.dequantize(each) for each in move(*traced).matrices()])
        assert torch.equal(moved, move(*values))
    assert not sources.expanded_by_loader
    for change in (
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: a[:, :64],
        lambda a, b: a[:, 1:3],
        lambda a, b: a.reshape(128, 256),
        lambda a, b: a + b,
    ):
        assert not isinstance(change(*traced), Traced)
        assert torch.equal(change(*traced), change(*values))
    assert sources.expanded_by_loader == {"0", "1"}


@pytest.mark.parametrize("layout", ["AWQ", "GPTQ"])
def test_int4_folders(device, saved, tmp_path, layout):
    tensors = safetensors.load_file(saved("qwen3_moe") / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        parts, _ = int4_parts(layout, *tensors.pop(name).shape, 32, act_order=layout == "GPTQ")
        names = {"qweight": "codes", "scales": "scales", "qzeros": "zeros", "g_idx": "group_index"}
        tensors |= {name[:-6] + k: parts[v] for k, v in names.items() if parts[v] is not None}
    config = json.loads((saved("qwen3_moe") / "config.json").read_text())
    config["quantization_config"] = {"quant_method": layout.lower(), "bits": 4, "group_size": 32}
    config["quantization_config"] |= {"desc_act": True, "sym": False} if layout == "GPTQ" else {}
    (folder := tmp_path / "small").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.save_file(tensors, folder / "model.safetensors")
    model = load(folder, device)
    assert formats_in(model) == {"int4", "bf16"}
    assert_logits_of(model, dequantized(folder))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_moe"])
def test_generating_from_padded_prompts(device, saved, tmp_path, kind, cache):
    folder = quantized(saved(kind), tmp_path, "nvfp4")
    model, plain = load(folder, device), load_plain(dequantized(folder))
    assert model.config._attn_implementation == "sluice"
    for mask in ([[1] * 6], [[1] * 6] * 2, [[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1]]):
        mask = torch.tensor(mask)
        result = model.generate(
            TOKENS[: len(mask)].to(device),
            attention_mask=mask.to(device),
            min_new_tokens=4,
            max_new_tokens=4,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        mask = torch.nn.functional.pad(mask, (0, 4), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        exact = plain(result.sequences.cpu(), mask, position_ids=positions).logits[:, 5:-1]
        assert_near(torch.stack(result.logits, 1), exact, 0.03)


def test_the_operator_of_a_padded_decode_passes_opcheck(device, saved):
    model, tokens = load(saved("llama"), device), TOKENS.to(device)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=device)
    calls = operator_calls(lambda: model.generate(tokens, attention_mask=mask, max_new_tokens=2))
    op = torch.ops.sluice.listed_decode.default
    torch.library.opcheck(op, calls[op])


def test_a_compiled_generate_is_one_graph(device, saved):
    model = load(saved("qwen3_moe"), device, "nvfp4")
    options = {"max_new_tokens": 5, "cache_implementation": "static", "output_logits": True}
    options |= {"return_dict_in_generate": True, "suppress_tokens": [*range(8), *range(9, 64)]}
    eager = model.generate(TOKENS.to(device), disable_compile=True, **options)
    settings = {} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = model.generate(TOKENS.to(device), compile_config=config, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert_near(torch.stack(compiled.logits), torch.stack(eager.logits), 0.03)


def test_a_model_outlives_its_folder_and_is_copied(saved, tmp_path):
    folder = quantized(saved("nemotron_h"), tmp_path, "nvfp4")
    model = load(folder, "cpu")
    before = model(TOKENS).logits
    (folder / "model.safetensors").unlink()
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, before)


def test_what_would_load_wrongly_is_refused(saved, tmp_path):
    folder = quantized(saved("llama"), tmp_path, "nvfp4")
    with refused("format: expected None for a checkpoint in nvfp4, got fp8"):
        load(folder, "cpu", "fp8")
    with refused("name_or_folder: expected a model's folder"):
        load(tmp_path / "missing", "cpu")
    tensors = safetensors.load_file(folder / "model.safetensors")
    kept = {k: v.clone() for k, v in tensors.items() if "layers.1.mlp.up_proj" not in k}
    safetensors.save_file(kept, folder / "model.safetensors")
    with refused(
        "every weight of LlamaForCausalLM, got none for model.layers.1.mlp.up_proj.weight"
    ):
        load(folder, "cpu")


@pytest.fixture(scope="module")
def smollm():
    """Its name on the Hub, or the folder SLUICE_SMOLLM."""
    name = os.environ.get("SLUICE_SMOLLM", SMOLLM)
    try:
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"this test needs {name}: {error}")
    return name


@pytest.mark.parametrize("page", ["README.md", "docs/torch.md"])
def test_the_docs_examples_run(device, smollm, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / page).read_text(), re.S
    )
    names = {}
    exec("".join(examples).replace(SMOLLM, smollm).replace('"cuda"', repr(device)), names)
    assert formats_in(names["model"]) == {names["layer"].format} == {"nvfp4"}


def test_a_trained_model_by_its_name(device, smollm, tmp_path):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(smollm),
        load(smollm, device, "nvfp4"),
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs.to(device), max_new_tokens=7).cpu()
    assert tokenizer.decode(tokens[0, -7:]) == "The capital of France is Paris."
    source = os.path.dirname(transformers.utils.cached_file(smollm, "config.json"))
    folder = quantized(source, tmp_path, "nvfp4")
    assert_logits_of(load(folder, device), dequantized(folder), tokens)


def test_batch_invariance_reaches_every_layer_of_sluice(saved):
    with pytest.warns(UserWarning, match=r"PyTorch runs .*mlp\.gate.*: not batch-invariant"):
        model = st.from_pretrained(saved("qwen3_moe"), "cpu", batch_invariant=True)
    layers = [x for x in model.modules() if isinstance(x, st.Linear | st.Experts)]
    assert {(type(x), x.batch_invariant) for x in layers} == {(st.Linear, True), (st.Experts, True)}
