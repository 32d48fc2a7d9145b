"""FP8 tensor cores from sluice.torch: W4A8 layers, and attention with FP8 queries."""

import pickle

import pytest
from api_support import random, refused, torch
from torch_support import assert_near, int4_parts, plain_linear, random_experts, random_routes, st

FP8 = torch.float8_e4m3fn


def int4_linear(device, k, group_size, act_order=False):
    parts, _ = int4_parts("CompressedTensors", 16, k, group_size, act_order)
    return st.Linear.from_codes("int4", **parts, device=device)


@pytest.mark.parametrize("format_", ["mxfp4", "int4"])
def test_a_linear_layer_multiplies_its_rounded_rows(device, format_):
    if format_ == "int4":
        layer = int4_linear(device, 72, 72)
    else:
        layer = st.Linear.from_linear(plain_linear(device=device), format_)
    weight, x = layer.dequantize(torch.float32), random(2, 9, layer.in_features, device=device)
    assert st.use_fp8_inputs_(layer) == [""]
    expected = st.dequantize(st.quantize(x, "fp8"), torch.float32) @ weight.T
    expected += 0 if layer.bias is None else layer.bias
    assert_near(layer(x), expected.unflatten(0, (2, 9)))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_the_choice_is_saved_and_can_be_taken_back_with_the_weight_whole(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    x = random(5, 64, device=device)
    before, state = layer(x), layer.state_dict()
    st.use_fp8_inputs_(layer)
    assert not torch.equal(layer(x), before)
    assert_near(layer(x), before, 0.05)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert all(torch.equal(state[key], value) for key, value in layer.state_dict().items())
    assert st.use_fp8_inputs_(layer, False) == []
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("activation", ["swiglu", lambda gate, up: gate.relu() * up])
def test_experts(device, activation):
    experts = random_experts(device, "mxfp4", activation=activation)
    inputs = random_routes(device)
    before = experts(*inputs)
    assert st.use_fp8_inputs_(experts) == [""]
    assert not torch.equal(experts(*inputs), before)
    assert_near(experts(*inputs), before, 0.05)


def test_other_weights_keep_their_inputs():
    model = torch.nn.Sequential(
        st.Linear.from_linear(plain_linear(), "fp8"),
        int4_linear("cpu", 64, 16),
        int4_linear("cpu", 64, 32, act_order=True),
        int4_linear("cpu", 64, 32),
    )
    assert st.use_fp8_inputs_(model) == ["3"]


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_attention_takes_fp8_queries(device, dtype):
    query, key, value = (
        random(90, heads, 128, device=device, seed=seed).to(FP8)
        for seed, heads in enumerate([4, 2, 2])
    )
    output = st.attention(query, key, value, query_scale=0.5, dtype=dtype)
    assert output.dtype == (dtype or torch.bfloat16)
    assert_near(output, st.attention(query.bfloat16() / 2, key, value), 0.03)
    with refused("query: expected bf16, or e4m3 beside a cache of e4m3"):
        st.attention(query, key.bfloat16(), value.bfloat16())
