"""sluice.torch under opcheck, torch.compile and CUDA graphs."""

import pytest
from api_support import random, torch
from torch_support import (
    assert_near,
    operator_calls,
    plain_linear,
    random_experts,
    random_routes,
    st,
)

nn = torch.nn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Step(nn.Module):
    """Calls every operator, on [tokens, 64]."""

    def __init__(self, device):
        super().__init__()
        self.qkv = st.Linear.from_linear(plain_linear(192, device=device), "nvfp4")
        self.router = st.Linear.from_linear(plain_linear(4, device=device))
        self.fused = random_experts(device)
        self.unfused = random_experts(device, activation=nn.ReLU(), has_gate=False)
        for name in ("keys", "values"):
            self.register_buffer(name, random(2, 16, 1, 64, device=device))

    def forward(self, x):
        slots = torch.arange(x.shape[0], device=x.device)
        q, k, v = self.qkv(st.rms_norm(x)).unflatten(1, (3, 1, 64)).unbind(1)
        q = st.write_cache(k, v, self.keys, self.values, slots, query=q)
        table = torch.arange(2, device=x.device)[None]
        paged = st.paged_attention(q, self.keys, self.values, table, slots[-1:] + 1)
        part = st.attention(q, k, v, return_lse=True)
        x, total = st.add_rms_norm(paged[:, 0], st.merge_attention(*part, *part)[0][:, 0])
        x = st.dequantize(st.quantize(x, "nvfp4"))
        routes = st.route(self.router(x), 2)
        logits = self.fused(x, *routes)
        return logits, self.unfused(total, *routes), st.sample(logits, seeds=slots.clone())


def assert_same_step(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert_near(actual[1], expected[1])  # The compiler may fuse its weighted sum.
    assert torch.equal(actual[2], expected[2])


def test_every_operator_passes_opcheck(device):
    calls = operator_calls(Step(device), random(5, 64, device=device))
    assert len(calls) == 11
    for op, args in calls.items():
        torch.library.opcheck(op, args)


def test_the_fused_options_pass_opcheck_and_compile(device):
    layer = st.Linear.from_linear(plain_linear(64, device=device), "nvfp4")
    experts = random_experts(device, activation="relu2", has_gate=False)
    caches = [random(5, 1, 64, device=device) for _ in range(2)]
    x, *routes = random_routes(device)

    def step(x, weight):
        x, total = st.add_rms_norm(x, x, weight, input_weight=weight, sum_scale=0.5)
        k, slots = x[:, None], torch.arange(5, device=x.device)
        norms = {"query_norm": weight, "norms_span_heads": True, "normalizes_values": True}
        q = st.write_cache(k, k, *caches, slots, query=k, **norms)
        x = st.attention(q, k, k, chunk=2, gate=total[:, None])[:, 0]
        x = experts(x, *routes, shared_output=layer(x, activation="relu2"), shared_gate=weight)
        return layer(x, soft_cap=30.0)

    weight = random(64, device=device, seed=1)
    calls = operator_calls(step, x, weight)
    assert len(calls) == 5
    for op, args in calls.items():
        torch.library.opcheck(op, args)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight), step(x, weight))


def test_one_graph_serves_every_number_of_tokens(device):
    step = Step(device)
    # The CPU's inductor takes long to build its C++, so one small test below has it.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    compiled(random(5, 64, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (3, 17, 30):
            x = random(tokens, 64, device=device, seed=tokens)
            assert_same_step(compiled(x), step(x))


def test_layers_of_one_shape_share_one_compilation(device):
    layers = [st.Linear.from_linear(plain_linear(seed=i, device=device), "nvfp4") for i in range(3)]
    experts = [random_experts(device, seed=i) for i in range(3)]
    inputs = random_routes(device)
    call = torch.compile(lambda a, b, x, *routes: a(b(x, *routes)), fullgraph=True)
    call(layers[0], experts[0], *inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        for a, b in zip(layers, experts, strict=True):
            assert torch.equal(call(a, b, *inputs), a(b(*inputs)))


def test_a_compiled_forward_runs_with_autograd_on_and_its_backward_raises(device):
    layer = st.Linear.from_linear(plain_linear(64, device=device), "nvfp4")
    model = nn.Sequential(plain_linear(64, device=device), layer)
    x = random(3, 64, device=device)
    output = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(output, model(x))
    with pytest.raises(RuntimeError, match="for inference"):
        output.sum().backward()


def test_compiled_code_reads_the_weight(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    read = torch.compile(lambda: layer.weight + 0, fullgraph=True, backend="aot_eager")
    assert_near(read(), layer.dequantize())


def test_export_keeps_the_operator(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    x = random(3, 64, device=device)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@torch.no_grad()
def test_reduce_overhead(cuda):
    step = Step("cuda")
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(5):
        x = random(5, 64, device="cuda", seed=seed)
        assert_same_step(compiled(x), step(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_a_capture_with_no_warm_up(cuda):
    step, x = Step("cuda"), random(20, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(x)
    for seed in range(2):
        x.copy_(random(20, 64, seed=seed))
        graph.replay()
        assert_same_step(outputs, step(x))
