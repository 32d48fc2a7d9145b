"""sluice.torch's recurrent layers, against transformers' own."""

from itertools import accumulate

import pytest
from api_support import random, refused, sluice, torch
from recurrent_support import Glm, Kimi, Lfm, Nemotron, Qwen, assert_heads_near, indices, on
from torch_support import assert_near, operator_calls, st

# The host rounds only its output. A GPU's chunks go through bf16 tensor cores.
OUTPUT_BOUND = {"cpu": 2**-8, "cuda": 2**-6}
STATE_BOUND = {"cpu": 2**-16, "cuda": 2**-6}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def pools_for(device, state, conv_state, dtype=torch.bfloat16):
    """Five slots, none of them zero."""
    return {
        "state": random(5, *state.shape, dtype=torch.float32, device=device),
        "conv_state": random(5, *conv_state.shape, dtype=dtype, device=device),
    }


def run_in_calls(function, device, sequences, slots, calls):
    """Each call has so many more tokens of each sequence. Returns each sequence's output."""
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for counts in calls:
        cuts = list(zip(sequences, done, counts, strict=True))
        rows = {k: torch.cat([x[k][at : at + n] for x, at, n in cuts]) for k in sequences[0]}
        initial = [slot if at else -1 for slot, at in zip(slots, done, strict=True)]
        output = function(
            **on(device, rows),
            slots=indices(device, *slots),
            initial_slots=indices(device, *initial),
            query_starts=indices(device, 0, *accumulate(counts)),
        )
        for index, part in enumerate(output.split(counts)):
            outputs[index].append(part)
            done[index] += counts[index]
    return [torch.cat(parts) for parts in outputs]


def assert_output_near(actual, expected, heads, device):
    by_head = (each.unflatten(1, (heads, -1)).transpose(0, 1) for each in (actual, expected))
    assert_heads_near(*by_head, OUTPUT_BOUND[device])


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*[(each, torch.bfloat16) for each in (Qwen, Kimi, Glm, Nemotron)], (Qwen, torch.float16)],
)
def test_any_mix_of_prefill_and_decode_is_transformers_layer(device, family, dtype):
    oracle, slots = family(dtype), (3, 0, 2)
    calls = [(70, 3, 0), (1, 1, 12), (66, 5, 1), (1, 1, 1)]
    expected = [oracle.sequence(sum(each), i) for i, each in enumerate(zip(*calls, strict=True))]
    pools = pools_for(device, *expected[0][2:], dtype)
    before = {name: pool.clone() for name, pool in pools.items()}

    def layer(**rows):
        return st.recurrent(**rows, **pools, **on(device, oracle.options()))

    outputs = run_in_calls(layer, device, [each[0] for each in expected], slots, calls)
    for slot, actual, (_, output, state, history) in zip(slots, outputs, expected, strict=True):
        assert_output_near(actual, output, len(state), device)
        assert_heads_near(pools["state"][slot], state, STATE_BOUND[device])
        assert torch.equal(pools["conv_state"][slot].cpu().float(), history)
    for name, pool in pools.items():
        assert torch.equal(pool[[1, 4]], before[name][[1, 4]])


def test_the_convolution_with_both_gates_is_lfms_layer(device):
    oracle, slots, calls = Lfm(), (1, 0), [(70, 1), (1, 1), (2, 9)]
    expected = [oracle.sequence(sum(each), i) for i, each in enumerate(zip(*calls, strict=True))]
    state = random(2, 2, 32, device=device)

    def layer(**rows):
        return st.causal_conv(**rows, state=state, **on(device, oracle.options()))

    outputs = run_in_calls(layer, device, [each[0] for each in expected], slots, calls)
    for slot, actual, (_, output, _, history) in zip(slots, outputs, expected, strict=True):
        assert_near(actual, output)
        assert torch.equal(state[slot].cpu(), history.bfloat16())


@pytest.mark.parametrize("tokens", [3, 20])
def test_activated_gates_and_leading_axes_are_transformers_delta_rule(device, tokens):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    input = random(2, tokens, 2 * (64 + 64 + 32))
    decay, beta = random(2, 2, tokens, 2, dtype=torch.float32, seed=1).sigmoid()
    initial = random(2, 2, 32, 64, dtype=torch.float32, seed=2) / 8
    heads = (each.float().unflatten(2, (2, -1)) for each in input.split([128, 128, 64], 2))
    expected, final = torch_recurrent_gated_delta_rule(
        *heads,
        g=decay.log(),
        beta=2 * beta,
        initial_state=initial.mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state = initial.to(device, copy=True)
    output = st.recurrent(
        *(input.to(device), state, torch.arange(2, device=device)),
        **on(device, {"decay": decay.log(), "beta": beta}),
        rule="gated-delta",
        activated=True,
        beta_scale=2.0,
    )
    for index in range(2):
        assert_output_near(output[index], expected[index].flatten(1), 2, device)
        assert_heads_near(state[index], final[index].mT, STATE_BOUND[device])


def test_snapshots_padding_and_rows_in_no_sequence(device):
    oracle = Qwen()
    rows, output, state, history = oracle.sequence(3, 0)
    pools = pools_for(device, state, history)
    actual = st.recurrent(
        **on(device, {name: each.repeat(3, 1) for name, each in rows.items()} | oracle.options()),
        **pools,
        slots=indices(device, 0, -1),
        initial_slots=indices(device, -1, -1),
        snapshot_slots=indices(device, -1, -1, 4, *[-1] * 6),
        query_starts=indices(device, 0, 5, 7),
        max_query_length=5,
    )
    assert_output_near(actual[:3], output, len(state), device)
    assert not actual[5:].any()
    assert_heads_near(pools["state"][4], state, STATE_BOUND[device])
    assert torch.equal(pools["conv_state"][4].cpu().float(), history)


class Step(torch.nn.Module):
    """Both operators, for two sequences, on slices of one projection [tokens, 1544]."""

    def __init__(self, device):
        super().__init__()
        oracle = Qwen()
        self.options = on(device, oracle.options())
        pools = pools_for(device, *oracle.sequence(1, 0)[2:])
        pools["history"] = random(5, 2, 512, device=device)
        for name, pool in pools.items():
            self.register_buffer(name, pool)
        self.weight = torch.nn.Parameter(random(512, 3, device=device))

    def forward(self, x, slots):
        input, gate, decay, beta = x.split([1024, 512, 4, 4], 1)
        rows = {"gate": gate, "decay": decay, "beta": beta, "conv_state": self.conv_state}
        output = st.recurrent(input, self.state, slots, **rows, **self.options)
        return st.causal_conv(output, self.history, slots, self.weight, silu=True)


def step_inputs(device, tokens, seed=0):
    return random(tokens, 1544, device=device, seed=seed), indices(device, seed % 4, 4)


def assert_same_pools(first, second):
    assert all(map(torch.equal, first.buffers(), second.buffers()))


@torch.no_grad()
def test_both_operators_pass_opcheck(device):
    calls = operator_calls(Step(device).requires_grad_(False), *step_inputs(device, 4))
    assert len(calls) == 2
    for op, args in calls.items():
        torch.library.opcheck(op, args)


@torch.no_grad()
def test_one_compilation_serves_prefill_and_decode(device):
    step, eager = Step(device), Step(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for seed, tokens in enumerate((26, 2, 6)):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            inputs = step_inputs(device, tokens, seed)
            assert torch.equal(compiled(*inputs), eager(*inputs))
    assert_same_pools(step, eager)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_forward_runs_with_autograd_on_and_its_backward_raises(device, is_compiled):
    step, eager, inputs = Step(device), Step(device), step_inputs(device, 2)
    inputs[0].requires_grad_()
    call = torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step
    output = call(*inputs)
    with torch.no_grad():
        assert torch.equal(output, eager(*inputs))
    assert_same_pools(step, eager)
    with pytest.raises(RuntimeError, match="for inference"):
        output.sum().backward()


@pytest.mark.parametrize("tokens", [2, 40])
@torch.no_grad()
def test_a_capture_with_no_warm_up_follows_the_slots(cuda, tokens):
    step, eager, inputs = Step("cuda"), Step("cuda"), step_inputs("cuda", tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(*inputs)
    for seed in range(3):
        for held, new in zip(inputs, step_inputs("cuda", tokens, seed), strict=True):
            held.copy_(new)
        graph.replay()
        assert torch.equal(output, eager(*inputs))
    assert_same_pools(step, eager)


def test_bad_calls_are_refused_and_change_no_state(device):
    oracle = Qwen()
    rows, _, state, history = oracle.sequence(4, 0)
    good = on(device, rows | oracle.options()) | pools_for(device, state, history)
    good["slots"], before = indices(device, 0), good["state"].clone()
    for text, change in {
        "rule: expected one of gated-delta, kda, mamba2": {"rule": "gla"},
        "norm: expected one of None, then-silu": {"norm": "silu"},
        "input: expected 512 values and 256 for each key head": {"input": good["input"][:, 8:]},
        "decay: expected a row for each row of bfloat16[4, 1024]": {"decay": good["decay"][1:]},
        "a_log: expected": {"a_log": None},
        "gate: expected": {"norm": None},
        "conv_state: expected": {"conv_state": None},
        "state: expected": {"state": good["state"].mT},
        "input: expected a multiple of the 3 sequences": {"slots": indices(device, 0, 1, 2)},
    }.items():
        with refused(text):
            st.recurrent(**good | change)
    with pytest.raises(sluice.Error, match="slot"):
        st.recurrent(**good | {"slots": indices(device, 5)})
        st.synchronize()
    assert torch.equal(good["state"], before)


def test_a_plan_is_made_for_little_more_than_the_call():
    from sluice.torch._recurrent import _planned_tokens

    planned = {tokens: _planned_tokens(tokens) for tokens in range(1, 1 << 16)}
    assert all(tokens <= most <= 1.25 * tokens + 7 for tokens, most in planned.items())
    assert len(set(planned.values())) < 64
