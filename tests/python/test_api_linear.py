"""pack and LinearPlan, against PyTorch's arithmetic on the same bits."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from api_support import random, random_fp4, refused, sluice, torch

DType, ErrorCode = sluice.DType, sluice.ErrorCode
N, K, MAX_ROWS = 200, 576, 70


class Layer:
    def __init__(self, stream, device, name="nvfp4", activation=DType.BF16, **spec):
        matrix, self.values = random_fp4(name, N, K, device)
        self.weight = sluice.pack(stream, matrix, activation=activation)
        self.plan = sluice.LinearPlan(stream, weight=self.weight.spec(), max_rows=MAX_ROWS, **spec)

    def run(self, stream, x, bias=None, dtype=None):
        y = torch.empty(len(x), N, dtype=dtype or x.dtype, device=x.device)
        self.plan.execute(stream, input=x, weight=self.weight, bias=bias, output=y)
        return y

    def check(self, y, x, bias=None):
        """Allows one rounding of the output, and one of fp32 for each term of its sum."""
        x, bias = x.cpu().double(), torch.zeros(N) if bias is None else bias.cpu().double()
        exact = x @ self.values.T + bias
        summation = K * 2**-24 * (x.abs() @ self.values.abs().T + bias.abs())
        bound = exact.abs() * torch.finfo(y.dtype).eps / 2 + summation
        assert ((y.cpu().double() - exact).abs() <= bound).all()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("activation", "dtype"), [(DType.BF16, torch.bfloat16), (DType.F16, torch.float16)]
)
def test_the_product_matches_pytorch(stream, device, name, activation, dtype):
    layer = Layer(stream, device, name, activation)
    for rows in (0, 1, 9, MAX_ROWS):
        x, bias = random(rows, K, dtype=dtype, device=device), random(N, dtype=dtype, device=device)
        layer.check(layer.run(stream, x), x)
        layer.check(layer.run(stream, x, bias), x, bias)


def test_spec_options_reach_the_plan(stream, device):
    layer, x = Layer(stream, device, output=DType.F32, portable=True), random(5, K, device=device)
    layer.check(layer.run(stream, x, dtype=torch.float32), x)
    spec = sluice.LinearSpec(
        weight=layer.weight.spec(), max_rows=MAX_ROWS, output=DType.F32, portable=True
    )
    assert layer.plan.spec() == spec == sluice.LinearPlan(stream, spec).spec()
    assert (layer.plan.describe(5) == "fp64 reference") == (device == "cpu")


def test_slices_views_and_borrowed_tensors_are_operands(stream, device):
    layer = Layer(stream, device)
    x, wide = random(4, 2 * K, device=device)[:, K:], random(4, N + 3, device=device)
    before = wide.clone()
    layer.plan.execute(
        stream,
        input=sluice.TensorView.borrow(x),
        weight=layer.weight,
        output=sluice.TensorView(wide).slice(1, 3, N + 3),
    )
    layer.check(wide[:, 3:], x)
    assert torch.equal(wide[:, :3], before[:, :3])


def test_bad_operands_are_named_and_nothing_is_written(stream, device):
    layer = Layer(stream, device)
    x, y = random(4, K, device=device), torch.zeros(4, N, dtype=torch.bfloat16, device=device)
    good = {"input": x, "weight": layer.weight, "output": y}
    for change, text in [
        ({"input": x.float()}, f"input: expected bf16[rows, {K}], got f32[4, {K}]"),
        ({"input": x.T.contiguous().T}, "input: expected consecutive elements"),
        ({"input": x[:1].expand(4, K)}, "input: expected a stride of at least"),
        ({"bias": 1.0}, "bias: expected a DLPack tensor, got float"),
        ({"output": y[:3]}, f"output: expected bf16[4, {N}], got bf16[3, {N}]"),
    ]:
        with refused(text):
            layer.plan.execute(stream, **(good | change))
    if device == "cuda":
        with refused("input: expected it on cuda:0", ErrorCode.ContextMismatch):
            layer.plan.execute(stream, **(good | {"input": x.cpu()}))
    assert not y.any()


def test_a_graph_outlives_its_plan_and_weight(stream, device):
    layer, side = Layer(stream, device), stream.context().create_stream()
    x = random(3, K, device=device)
    with side.begin_capture() as capture:
        y = torch.from_dlpack(stream.allocate(DType.BF16, [3, N]))
        layer.plan.execute(side, input=x, weight=layer.weight, output=y)
        graph = capture.finish()
    del layer.plan, layer.weight
    for seed in (1, 2):
        x.copy_(random(3, K, seed=seed))
        graph.launch(stream)
        layer.check(y, x)


def test_it_runs_on_a_side_stream_of_pytorchs(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = sluice.Stream.wrap(torch.cuda.current_stream())
        layer, x = Layer(stream, "cuda"), random(3, K, device="cuda")
        layer.check(layer.run(stream, x * 2) / 2, x)


def test_it_runs_inside_pytorchs_graph(cuda):
    layer = Layer(sluice.Stream.wrap(torch.cuda.current_stream()), "cuda")
    x, graph = random(3, K, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.run(sluice.Stream.wrap(torch.cuda.current_stream()), x * 2) / 2
    del layer.plan, layer.weight
    cuda.synchronize()
    for seed in (1, 2):
        x.copy_(random(3, K, seed=seed))
        graph.replay()
        layer.check(y, x)


def test_threads_share_a_plan(stream, device):
    layer = Layer(stream, device)
    inputs = [random(2, K, device=device, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: layer.run(stream, x), inputs), strict=True):
            layer.check(y, x)


def test_check_linear_finds_the_wrong_element():
    (matrix, values), x, bias = random_fp4("nvfp4", N, K), random(4, K), random(N)
    y = (x.double() @ values.T + bias).bfloat16()
    assert sluice.check_linear(input=x, weights=[matrix], bias=bias, output=y).is_within_bound()
    y[2, 7] += 8
    error = sluice.check_linear(input=x, weights=[matrix], bias=bias, output=y)
    assert (error.is_within_bound(), error.worst_row, error.worst_column) == (False, 2, 7)


def test_specs_are_values():
    weight = sluice.WeightSpec(format=sluice.WeightFormat.MXFP4, n=8, k=32)
    spec = sluice.LinearSpec(weight=weight, max_rows=4)
    assert {spec: "plan"}[pickle.loads(pickle.dumps(spec))] == "plan"
    assert spec != sluice.LinearSpec(weight=weight, max_rows=5)
    assert eval(repr(spec), vars(sluice).copy()) == spec
    with pytest.raises(AttributeError):
        spec.max_rows = 5
    with refused("max_rows: expected 1 to"):
        sluice.LinearPlan(sluice.Context.host().create_stream(), weight=weight, max_rows=0)


def test_precompile_fills_the_shared_cache_with_no_gpu(tmp_path):
    ampere = sluice.DeviceProperties(
        compute_capability=80,
        multiprocessors=108,
        shared_bytes_per_block=163 << 10,
        shared_bytes_per_multiprocessor=164 << 10,
        l2_bytes=40 << 20,
        memory_bytes=80 << 30,
    )
    weight = sluice.WeightSpec(format=sluice.WeightFormat.NVFP4, n=N, k=K)
    before, compiler = sluice.Compiler.shared(), sluice.Compiler(cache_directory=tmp_path)
    sluice.Compiler.set_shared(compiler)
    try:
        sluice.LinearPlan.precompile(ampere, weight=weight, max_rows=1)
    finally:
        sluice.Compiler.set_shared(before)
    assert compiler.statistics().size_bytes > 0
