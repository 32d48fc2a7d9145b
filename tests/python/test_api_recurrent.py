"""RecurrentPlan and CausalConvPlan from Python, against PyTorch."""

from api_support import random, refused, sluice, torch


def test_mamba2_with_no_decay_is_causal_linear_attention(stream, device):
    sizes = {"heads": 1, "key_heads": 1, "key_dim": 64, "value_dim": 64, "max_tokens": 8}
    plan = sluice.RecurrentPlan(stream, rule=sluice.Recurrence.Mamba2, activated=True, **sizes)
    input = random(5, 192, device=device)
    operands = {
        "input": input,
        "decay": torch.zeros(5, 1, device=device),
        "beta": torch.ones(5, 1, device=device),
        "state": torch.zeros(2, 1, 64, 64, device=device),
        "output": input.new_empty(5, 64),
        "slots": torch.tensor([1], device=device),
    }
    plan.execute(stream, **operands)
    x, b, c = input.double().chunk(3, 1)
    expected = (c @ b.T).tril() @ x
    torch.testing.assert_close(operands["output"].double(), expected, rtol=2**-8, atol=1e-4)
    torch.testing.assert_close(operands["state"][1, 0], (x.T @ b).float())
    assert not operands["state"][0].any()
    with refused("a_log: expected"):
        plan.execute(stream, **operands, a_log=torch.zeros(1, device=device))


def test_the_convolution_is_pytorchs_and_a_bad_slot_can_be_polled(stream, device):
    plan = sluice.CausalConvPlan(stream, channels=16, width=4, silu=True, poll_faults=True)
    input, weight = random(6, 16, device=device), random(16, 4, device=device, seed=1)
    state, output = random(1, 3, 16, device=device, seed=2), torch.ones_like(input)
    window = torch.cat([state[0], input[:3]]).double().T
    expected = torch.nn.functional.conv1d(window, weight.double()[:, None], groups=16).T
    slots = torch.tensor([0, 1], dtype=torch.int32, device=device)
    plan.execute(stream, input=input, weight=weight, state=state, output=output, slots=slots)
    expected = torch.nn.functional.silu(expected)
    torch.testing.assert_close(output[:3].double(), expected, rtol=2**-8, atol=1e-5)
    assert torch.equal(state[0], input[:3])
    assert not output[3:].any()
    assert plan.status().take_blocking() == [sluice.Fault.StateSlot]
