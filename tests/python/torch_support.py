"""What the tests of sluice.torch share."""

from api_support import random, sluice, torch

st = sluice.torch

QUANTIZED = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-block"]


def assert_near(actual, expected, limit=2**-7):
    """Within two roundings to bf16, as a share of the whole."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert (actual - expected).norm() <= limit * expected.norm()


def operator_calls(function, *arguments):
    """Each of Sluice's operators that the function calls, with its last arguments."""
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "sluice":
                calls[op] = args
            return op(*args, **(kwargs or {}))

    with Recorder():
        function(*arguments)
    return calls


def plain_linear(n=48, k=64, *, bias=True, dtype=torch.bfloat16, device="cpu", seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(k, n, bias).to(device, dtype)


def random_experts(device, format="nvfp4", *, seed=0, has_gate=True, **options):
    """Four experts with biases, for rows of 64."""
    gate, up = (random(4, 32, 64, seed=seed + i) / 8 for i in range(2))
    biases = {"up_bias": random(4, 32, seed=seed + 3), "down_bias": random(4, 64, seed=seed + 4)}
    if has_gate:
        biases["gate_bias"] = random(4, 32, seed=seed + 5)
    down = random(4, 64, 32, seed=seed + 2) / 4
    gate = gate if has_gate else None
    return st.Experts(gate, up, down, format=format, device=device, **biases, **options)


def random_routes(device, tokens=5):
    ids = random(tokens, 4, dtype=torch.float32, seed=1).topk(2).indices
    weights = random(tokens, 2, dtype=torch.float32, seed=2).softmax(-1)
    return random(tokens, 64, device=device), ids.to(device), weights.to(device)


def int4_parts(layout, n, k, group_size, act_order=False):
    """Keywords of a MatrixView, and the values that they stand for."""
    generator = torch.Generator().manual_seed(n + k)
    codes = torch.randint(16, (n, k), generator=generator)
    zeros = torch.randint(16, (n, k // group_size), generator=generator)
    scales = (torch.rand(zeros.shape, generator=generator) / 50 + 0.005).half()
    groups = torch.arange(k) // group_size
    if act_order:
        groups = groups[torch.randperm(k, generator=generator)]

    def words(nibbles, order=range(8)):
        return (nibbles.unflatten(1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1)

    awq = [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {
        "CompressedTensors": (words(codes), scales, words(zeros.T).T),
        "AWQ": (words(codes.T, awq), scales.T, words(zeros.T, awq)),
        "GPTQ": (words(codes).T, scales.T, words(zeros.T) - 0x11111111),
        "GPTQv2": (words(codes).T, scales.T, words(zeros.T)),
    }[layout]
    parts = {
        "codes": stored[0].int().contiguous(),
        "scales": stored[1].contiguous(),
        "zeros": stored[2].int().contiguous(),
        "group_size": group_size,
        "group_index": groups.int() if act_order else None,
        "int4_layout": getattr(sluice.Int4Layout, layout),
    }
    return parts, (codes - zeros[:, groups]) * scales[:, groups].float()
