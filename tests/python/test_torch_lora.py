"""sluice.torch's LoRA and gate functions, against PyTorch's arithmetic in fp64."""

import pytest
from api_support import random, refused, sluice, torch
from torch_support import operator_calls, st

F = torch.nn.functional
GATES = {
    "swiglu": lambda g, u: F.silu(g) * u,
    "geglu": lambda g, u: F.gelu(g) * u,
    "geglu-tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "clamped-swiglu": lambda g, u: (
        (a := g.clamp(max=1.5)) * torch.sigmoid(1.702 * a) * (u.clamp(-1.5, 1.5) + 1)
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_rounded_once(actual, exact):
    """Half a step of bf16, and fp32's error on sums whose terms cancel."""
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=2**-14)


class Adapted(torch.nn.Module):
    """Three slots of the ranks 16, 8 and 16."""

    def __init__(self, device, widths, activation=None):
        super().__init__()
        self.widths, self.activation = widths, activation
        self.a = random(3, len(widths), 16, 64, device=device) / 8
        self.b = random(3, sum(widths), 16, device=device) / 4
        self.scales = torch.tensor([2.0, 0.5, 1.0], device=device)
        self.ranks = torch.tensor([16, 8, 16], dtype=torch.int32, device=device)

    def inputs(self, tokens):
        device = self.a.device
        base = random(tokens, sum(self.widths), device=device)
        return random(tokens, 64, device=device), torch.arange(tokens, device=device) % 4 - 1, base

    def shrink(self, x, ids):
        return st.lora_shrink(x, self.a, self.scales, ids, ranks=self.ranks)

    def forward(self, x, ids, base):
        options = {"widths": self.widths, "ranks": self.ranks, "activation": self.activation}
        return st.lora_expand(self.shrink(x, ids), self.b, ids, base, **options)


def test_a_batch_invariant_shrink_gives_a_token_the_same_bits_alone(device):
    x, a = random(300, 2048, device=device), random(1, 1, 16, 2048, device=device)
    scales, ids = torch.ones(1, device=device), torch.zeros(300, dtype=torch.int32, device=device)
    whole = st.lora_shrink(x, a, scales, ids, batch_invariant=True)
    assert torch.equal(st.lora_shrink(x[:9], a, scales, ids[:9], batch_invariant=True), whole[:9])


@pytest.mark.parametrize("tokens", [0, 7, 300])
@pytest.mark.parametrize(("widths", "activation"), [((32, 8, 8), None), ((48, 48), "swiglu")])
def test_each_token_gets_its_own_adapter(device, tokens, widths, activation):
    layer = Adapted(device, widths, activation)
    x, ids, base = layer.inputs(tokens)
    used = (torch.arange(16, device=device) < layer.ranks[ids, None]) & (ids[:, None] >= 0)
    factors = (layer.scales[ids, None] * used)[:, None]
    shrunk = layer.shrink(x, ids)
    exact = torch.einsum("tk,tprk->tpr", x.double(), layer.a[ids].double()) * factors
    assert_rounded_once(shrunk, exact)

    parts = zip(shrunk.double().unbind(1), layer.b[ids].double().split(widths, 1), strict=True)
    sums = base + torch.cat([torch.einsum("tr,tnr->tn", h, b) for h, b in parts], 1)
    assert_rounded_once(
        layer(x, ids, base), GATES[activation](*sums.chunk(2, 1)) if activation else sums
    )


@pytest.mark.parametrize("activation", GATES)
def test_gates_in_halves_and_interleaved(device, activation):
    x = random(2, 3, 42, device=device)
    exact = x.double()
    assert_rounded_once(st.gate(x, activation, limit=1.5), GATES[activation](*exact.chunk(2, -1)))
    assert_rounded_once(
        st.gate(x, activation, limit=1.5, interleaved=True),
        GATES[activation](exact[..., ::2], exact[..., 1::2]),
    )


def test_relu2_keeps_the_width(device):
    x = random(3, 21, device=device)
    assert_rounded_once(st.gate(x, "relu2"), F.relu(x.double()) ** 2)


def test_mistakes_are_refused(device):
    layer = Adapted(device, (32, 8, 8))
    x, ids, base = layer.inputs(2)
    with refused("widths: expected one for each part"):
        st.lora_expand(layer.shrink(x, ids), layer.b, ids, base)
    with refused("activation: expected one of"):
        st.gate(x, "relu")
    with refused("input: expected"):
        st.gate(x[:, :7])
    with pytest.raises(sluice.Error, match="MatrixIndex"):  # noqa: PT012
        layer.shrink(x, ids + 3)
        st.synchronize()


def test_the_operators_pass_opcheck(device):
    layer = Adapted(device, (48, 48), "swiglu")
    calls = operator_calls(lambda *inputs: st.gate(layer(*inputs)), *layer.inputs(5))
    assert len(calls) == 3
    for op, args in calls.items():
        torch.library.opcheck(op, args)


@torch.no_grad()
def test_one_compilation_serves_every_batch(device):
    layer = Adapted(device, (48, 48), "swiglu")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate((26, 5)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            inputs = layer.inputs(tokens)
            assert torch.equal(compiled(*inputs), layer(*inputs))
