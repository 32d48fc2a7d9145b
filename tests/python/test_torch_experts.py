"""sluice.torch.Experts, against a loop over tokens."""

import pytest
from api_support import random, refused, sluice, torch
from torch_support import QUANTIZED, assert_near, random_experts, random_routes, st

functional = torch.nn.functional
ACTIVATIONS = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "geglu": lambda g, u: functional.gelu(g) * u,
    "geglu-tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "clamped-swiglu": lambda g, u: (
        g.clamp(max=1.5) * (1.702 * g.clamp(max=1.5)).sigmoid() * (u.clamp(-1.5, 1.5) + 1)
    ),
}
KINDS = {
    "fused": {},
    "function": {"activation": ACTIVATIONS["swiglu"]},
    "no gate": {"activation": lambda up: up.relu() ** 2, "has_gate": False},
    "relu2": {"activation": "relu2", "has_gate": False},
}


def expected(experts, x, ids, weights):
    named = ACTIVATIONS | {"relu2": KINDS["no gate"]["activation"]}
    activation = named.get(experts.activation, experts.activation)
    output = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for index in range(experts.num_experts):
        values = experts.expert(index).values()
        *first, down = (st.dequantize(each, torch.float32).double() for each in values)
        inner = x.double() @ torch.cat(first).T + experts.up_bias[index]
        rows = activation(*inner.chunk(len(first), -1)) @ down.T + experts.down_bias[index]
        output += rows * (weights * (ids == index)).sum(-1, keepdim=True)
    return output


@pytest.mark.parametrize("format_", [None, *QUANTIZED])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format(device, kind, format_):
    experts = random_experts(device, format_, **KINDS[kind])
    for tokens in (0, 1, 70):
        x, ids, weights = random_routes(device, tokens)
        ids[1::3, 0] = -1
        assert_near(experts(x, ids, weights), expected(experts, x, ids, weights))
    st.synchronize()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_fused_gate(device, activation):
    experts, inputs = (
        random_experts(device, activation=activation, limit=1.5),
        random_routes(device),
    )
    assert_near(experts(*inputs), expected(experts, *inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_leading_axes_and_float32(device, kind):
    experts = random_experts(device, **KINDS[kind]).float()
    x, ids, weights = (each.unflatten(0, (2, 3)) for each in random_routes(device, 6))
    output = experts(x.float(), ids.int(), weights)
    assert output.dtype == torch.float32
    assert_near(output, expected(experts, x, ids, weights))


@pytest.mark.parametrize("kind", ["fused", "function"])
def test_a_shared_expert_with_and_without_its_gate(device, kind):
    experts, inputs = random_experts(device, **KINDS[kind]), random_routes(device)
    shared, gate = random(5, 64, device=device, seed=7), random(1, 64, device=device, seed=8) / 8
    routed = expected(experts, *inputs)
    assert_near(experts(*inputs, shared_output=shared), routed + shared)
    weight = (inputs[0].double() @ gate.double().T).sigmoid()
    assert_near(experts(*inputs, shared_output=shared, shared_gate=gate), routed + weight * shared)
    with refused("shared_gate: expected none without shared_output, got bfloat16[1, 64]"):
        experts(*inputs, shared_gate=gate)
    with refused("shared_output: expected [5, 64], got bfloat16[1, 64]"):
        experts(*inputs, shared_output=gate)


@pytest.mark.parametrize("bad", [4, -2, 1 << 40])
@pytest.mark.parametrize("kind", KINDS)
def test_an_id_out_of_range_is_raised(device, kind, bad):
    experts, (x, ids, weights) = random_experts(device, **KINDS[kind]), random_routes(device)
    ids[2, 1] = bad
    with pytest.raises(sluice.Error, match="(?i)matrix") as caught:
        try:
            experts(x, ids, weights)
        finally:
            st.synchronize()
    assert caught.value.code == sluice.ErrorCode.PlanFault


def test_one_expert_is_overwritten_alone(device):
    experts, down = random_experts(device), random(64, 32, seed=20)
    before = [st.dequantize(experts.expert(index)["down"]) for index in range(4)]
    experts.overwrite_(2, down=down)
    before[2] = st.dequantize(st.quantize(down.to(device), "nvfp4"))
    for index, values in enumerate(before):
        assert torch.equal(st.dequantize(experts.expert(index)["down"]), values)
    inputs = random_routes(device)
    assert_near(experts(*inputs), expected(experts, *inputs))


def test_bad_input_is_named(device):
    experts, (x, ids, weights) = random_experts(device), random_routes(device)
    with refused("input: expected [..., 64], got bfloat16[5, 32]"):
        experts(x[:, :32], ids, weights)
    with refused("ids: expected integers [..., top_k] for 5 tokens, got int64[4, 2]"):
        experts(x, ids[:4], weights)
    with refused("index: expected 0 to 3, got 4"):
        experts.overwrite_(4, down=random(64, 32))
    with refused("weights: expected gate and up, down, or all, got ['up']"):
        experts.overwrite_(0, up=random(32, 64))
    with refused("down: expected 4 matrices [64, 32], got 4 of [32, 64]"):
        st.Experts(*[random(4, 32, 64)] * 3)
    with refused("activation: expected a function or relu2 without a gate, got 'swiglu'"):
        random_experts(device, has_gate=False)
    with refused("bfloat16 or float16 for experts that are not quantised"):
        random_experts(device, None).float()
