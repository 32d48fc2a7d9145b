"""from_pretrained runs recurrent layers on Sluice, and gives the logits of plain transformers."""

import copy
import pickle

import pytest
from api_support import torch
from pretrained_support import (
    HYBRIDS,
    assert_logits_of,
    load,
    load_plain,
    model_saver,
    transformers,
)
from torch_support import assert_near, operator_calls, st

# The name that replaces it is newer than the oldest transformers that Sluice supports.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# Long enough for the chunked kernels.
TOKENS = torch.arange(3, 27).reshape(2, 12)
MASK = torch.tensor([[0] * 3 + [1] * 9, [1] * 12])
GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
GREEDY |= {"output_logits": True, "suppress_tokens": [*range(8), *range(9, 64)]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return model_saver(tmp_path_factory)


def stateful_operators(function, *arguments):
    names = {op._opname for op in operator_calls(function, *arguments)}
    return names & {"recurrent", "causal_conv"}


def generated_logits(model, **options):
    inputs = {"input_ids": TOKENS.to(model.device), "attention_mask": MASK.to(model.device)}
    return torch.stack(model.generate(**inputs, **GREEDY | options).logits)


def assert_generates_as(logits, folder, **options):
    """As near to float32 as transformers' own bf16 is."""
    exact, rounded = (
        generated_logits(load_plain(folder, dtype), **options)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_near(logits, exact, 1.5 * (rounded - exact).norm() / exact.norm() + 2**-9)


@pytest.mark.parametrize("kind", HYBRIDS)
@torch.no_grad()
def test_prefill_and_decode_run_on_sluice_in_this_model_alone(device, saved, kind):
    model, tokens = load(saved(kind), device), TOKENS.to(device)
    recurrence = set() if kind == "lfm2" else {"recurrent"}
    assert stateful_operators(model, tokens) == {"causal_conv"} | recurrence
    cache = model(tokens).past_key_values
    assert stateful_operators(lambda: model(tokens[:, :1], past_key_values=cache)) == recurrence
    assert not stateful_operators(load_plain(saved(kind), torch.bfloat16), TOKENS)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
@torch.no_grad()
def test_a_fused_decode_step_leaves_a_cache_that_a_prompt_can_continue(device, saved, kind):
    if not hasattr(transformers.Cache, "get_recurrent_state"):
        pytest.skip(f"transformers {transformers.__version__} has another kind of cache")
    model, unfused_calls = load(saved(kind), device), []
    norm = model.model.layers[0].linear_attn.norm
    norm.register_forward_hook(lambda *arguments: unfused_calls.append(None))

    def in_pieces(tokens):
        cache, logits = None, []
        for piece in tokens.split([2, 1, 1, 1, 3, 1, 3], 1):
            result = model(piece, past_key_values=cache)
            cache = result.past_key_values
            logits.append(result.logits)
        assert cache.layers[0].get_seq_length() == tokens.shape[1]
        result.logits = torch.cat(logits, 1)
        return result

    in_pieces.device = device
    assert_logits_of(in_pieces, saved(kind), TOKENS)
    assert len(unfused_calls) == 3


@pytest.mark.parametrize("kind", HYBRIDS)
def test_generating_from_padded_prompts(device, saved, kind):
    model = load(saved(kind), device)
    for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
        assert_generates_as(generated_logits(model, **options), saved(kind), **options)


@pytest.mark.parametrize("kind", HYBRIDS)
@torch.no_grad()
def test_a_prompt_in_two_calls_after_the_cache_is_reordered(device, saved, kind):
    model = load(saved(kind), device)

    def in_two_calls(tokens):
        first = model(tokens.flip(0)[:, :9])
        first.past_key_values.reorder_cache(torch.tensor([1, 0], device=device))
        second = model(tokens[:, 9:], past_key_values=first.past_key_values)
        second.logits = torch.cat([first.logits.flip(0), second.logits], 1)
        return second

    in_two_calls.device = device
    assert_logits_of(in_two_calls, saved(kind), TOKENS)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
def test_a_compiled_generate_is_one_graph(device, saved, kind):
    torch.compiler.reset()
    settings = {} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    model, counts = load(saved(kind), device), torch._dynamo.utils.counters["stats"]
    graphs = counts["unique_graphs"]
    logits = generated_logits(model, cache_implementation="static", compile_config=config)
    assert counts["unique_graphs"] == graphs + 1
    assert_generates_as(logits, saved(kind))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
@torch.no_grad()
def test_float32_is_left_to_transformers(saved, kind):
    model = st.from_pretrained(saved(kind), "cpu", dtype=torch.float32, ignore=["*"])
    assert not stateful_operators(generated_logits, model)
    assert_near(generated_logits(model), generated_logits(load_plain(saved(kind))), 2**-16)


@pytest.mark.parametrize(
    ("change", "operators"),
    [
        ({"linear_key_head_dim": 136}, {"causal_conv"}),
        ({"linear_conv_kernel_dim": 9}, {"recurrent"}),
        ({"hidden_act": "gelu"}, {"recurrent"}),
    ],
)
def test_what_has_no_kernel_is_left_to_transformers(saved, change, operators):
    folder = saved("qwen3_5_text", **change)
    model = load(folder, "cpu")
    assert stateful_operators(generated_logits, model) == operators
    assert_generates_as(generated_logits(model), folder)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back(saved, kind):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip(f"transformers {transformers.__version__} cannot roll a recurrence back")
    model = load(saved(kind), "cpu")
    cache = model(TOKENS[:, :8]).past_key_values
    cache.activate_past_recording(recurrent_states_to_keep=3)
    before = model(TOKENS[:, 8:11], past_key_values=cache).logits
    for _ in range(2):
        cache.crop(-2)
        again = [model(TOKENS[:, i, None], past_key_values=cache).logits for i in (9, 10)]
        assert_near(torch.cat(again, 1), before[:, 1:])


def test_copies_of_a_layer_stay_on_sluice(saved):
    layer = load(saved("qwen3_5_text"), "cpu").model.layers[0].linear_attn
    x = torch.ones(1, 3, 128, dtype=torch.bfloat16)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert stateful_operators(other, x) == {"recurrent", "causal_conv"}
        assert torch.equal(other(x), layer(x))


def test_experts_with_no_gate_are_fused(saved):
    model = load(saved("nemotron_h"), "cpu")
    assert [x.activation for x in model.modules() if isinstance(x, st.Experts)] == ["relu2"]
    model = load(saved("nemotron_h", mlp_hidden_act="relu"), "cpu")
    assert_logits_of(model, saved("nemotron_h", mlp_hidden_act="relu"))


def test_a_model_with_a_vision_tower(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=HYBRIDS["qwen3_5_text"], vision_config=vision
    )
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = load(tmp_path, "cpu")
    assert type(model).__name__ == "Qwen3_5ForConditionalGeneration"
    assert stateful_operators(generated_logits, model) == {"recurrent", "causal_conv"}
    assert_generates_as(generated_logits(model), tmp_path)
