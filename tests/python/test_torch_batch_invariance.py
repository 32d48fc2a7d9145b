"""With batch_invariant, a row of sluice.torch's layers has the same bits in any batch."""

import copy

import pytest
from api_support import random, refused, torch
from torch_support import operator_calls, plain_linear, random_experts, random_routes, st


def assert_same_in_every_batch(layer, *inputs):
    whole = layer(*inputs)
    for rows in (slice(0, 1), slice(299, 300), slice(7, 24), slice(100, 230)):
        assert torch.equal(layer(*(each[rows] for each in inputs)), whole[rows])


@pytest.mark.parametrize("format_", [None, "nvfp4", "fp8-block"])
def test_linear(device, format_):
    k = 64 if device == "cpu" else 4096
    plain = plain_linear(32 if device == "cpu" else 1024, k, device=device)
    layer = st.Linear.from_linear(plain, format_, batch_invariant=True)
    x = random(300, k, device=device)
    assert_same_in_every_batch(layer, x)
    assert operator_calls(copy.deepcopy(layer), x[:1])[torch.ops.sluice.linear.default][-1] is True
    assert "batch_invariant=True" in repr(layer)


@pytest.mark.parametrize("activation", ["swiglu", lambda gate, up: gate.relu() * up])
def test_experts(device, activation):
    experts = random_experts(device, activation=activation, batch_invariant=True)
    inputs = random_routes(device, 300)
    assert_same_in_every_batch(experts, *inputs)
    (arguments,) = operator_calls(experts, *random_routes(device)).values()
    assert arguments[-1] is True


def test_a_shared_gate_needs_a_fused_activation():
    experts = random_experts("cpu", activation=torch.mul, batch_invariant=True)
    x, ids, weights = random_routes("cpu")
    with refused("shared_gate: expected none for batch-invariant experts"):
        experts(x, ids, weights, shared_output=x, shared_gate=x[0])


def test_quantize_moves_the_head_too_and_names_what_is_left():
    names = "up_proj", "lm_head", "router", "other"
    model = torch.nn.ModuleDict({name: plain_linear() for name in names})
    with pytest.warns(UserWarning, match="PyTorch runs router, other: not batch-invariant"):
        st.quantize_(model, "nvfp4", ignore=["other"], batch_invariant=True)
    converted = [(x.format, x.batch_invariant) for x in (model.up_proj, model.lm_head)]
    assert converted == [("nvfp4", True), ("bf16", True)]
