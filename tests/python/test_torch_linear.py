"""sluice.torch.Linear computes what nn.Linear does, and quantize_ puts it in a model."""

import subprocess
import sys

import pytest
from api_support import random, random_fp4, refused, sluice, torch
from torch_support import QUANTIZED, assert_near, int4_parts, plain_linear, st

nn, functional = torch.nn, torch.nn.functional


def expected(layer, x):
    bias = None if layer.bias is None else layer.bias.double()
    return functional.linear(x.double(), layer.dequantize(torch.float32).double(), bias)


def test_sluice_alone_does_not_import_pytorch():
    check = "import sluice, sys; assert 'torch' not in sys.modules; import sluice.torch; "
    check += "assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format_", [None, *QUANTIZED])
def test_every_format_and_type(device, format_, dtype):
    plain = plain_linear(144, 160, dtype=dtype, device=device)
    layer = st.Linear.from_linear(plain, format=format_)
    assert_near(layer.weight, plain.weight, 0.13 if format_ else 0)
    for rows in (1, 20, 300):
        x = random(rows, 160, dtype=dtype, device=device)
        assert layer(x).dtype == dtype
        assert_near(layer(x), expected(layer, x))


@pytest.mark.parametrize("format_", QUANTIZED)
def test_weights_are_rounded_as_the_host_rounds_them(device, format_):
    plain = plain_linear(1100, 4096)  # More than one band of rows.
    view = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=plain.weight.detach())
    rounded = sluice.quantize(view, sluice.parse_weight_format(format_))
    values = torch.from_dlpack(sluice.dequantize(rounded, torch.float32))
    layer = st.Linear.from_linear(plain, format_, device=device)
    assert torch.equal(layer.dequantize(torch.float32).cpu(), values)


@pytest.mark.parametrize("k", [64, 37])
def test_inputs_of_any_shape_and_strides(device, k):
    layer = st.Linear.from_linear(plain_linear(k=k, device=device), "fp8")
    x = random(2, 3, 2 * k + 1, device=device)
    inputs = [x[0, 0, :k], x[..., :k], x[..., 1::2], x[..., 1 : k + 1], x[:0, :, :k]]
    inputs += [x[:1, :1, :k].expand(4, 2, k), x[..., :k].transpose(0, 1), x.flatten()[1 : k + 1]]
    inputs += [x[..., :k].reshape(1, 2, 1, 3, 1, 1, 1, k), torch._neg_view(x[0, :, :k].clone())]
    for each in inputs:
        assert_near(layer(each), expected(layer, each))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_from_codes(device, name):
    view, values = random_fp4(name, 24, 64, device)
    codes, scales, factor = map(torch.from_dlpack, (view.codes, view.scales, view.global_scale))
    layer = st.Linear.from_codes(name, codes, scales, global_scale=factor)
    x = random(3, 64)
    assert_near(layer(x.to(device)), x.double() @ values.T)
    assert torch.equal(layer.dequantize(torch.float32).cpu(), values.float())


def test_swizzled_scales_are_read(device):
    view = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=random(150, 96))
    rounded = sluice.quantize(
        view, sluice.WeightFormat.NVFP4, scale_layout=sluice.ScaleLayout.Swizzled
    )
    values = torch.from_dlpack(sluice.dequantize(rounded, torch.bfloat16))
    assert torch.equal(st.Linear(rounded, device=device).dequantize().cpu(), values)


@pytest.mark.parametrize("layout", ["CompressedTensors", "AWQ", "GPTQ", "GPTQv2"])
def test_every_int4_layout(device, layout):
    parts, values = int4_parts(layout, 24, 128, 32, act_order=layout == "GPTQ")
    layer = st.Linear.from_codes("int4", device=device, **parts)
    x = random(3, 128)
    assert_near(layer(x.to(device)), x.float() @ values.T)
    assert torch.equal(layer.dequantize(torch.float32).cpu(), values)
    index = torch.tensor([9, 2, 23])
    assert torch.equal(
        st.dequantize(layer.matrices()[0].to("cpu").rows(index)), values[index].bfloat16()
    )


def test_from_a_checkpoints_layer(device, tmp_path):
    plain = plain_linear()
    tensors = {f"up.{name}": tensor for name, tensor in plain.state_dict().items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors")
    sluice.quantize_checkpoint(sluice.Checkpoint.open(tmp_path), tmp_path / "small")
    layer = st.Linear.from_checkpoint(tmp_path / "small", "up", device=device)
    x = random(3, 64, device=device)
    assert torch.equal(layer(x), st.Linear.from_linear(plain, "nvfp4", device=device)(x))


def test_it_runs_on_the_current_stream(cuda):
    layer = st.Linear.from_linear(plain_linear(device="cuda"), "nvfp4")
    x = random(3, 64, device="cuda")
    first = layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        assert torch.equal(layer(late.copy_(x)), first)


def test_autocast_gives_it_its_own_type(device):
    layer = st.Linear.from_linear(plain_linear(device=device))
    x = random(3, 64, dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(x), layer(x.bfloat16()))


def test_bad_input_is_named(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    with refused("input: expected [..., 64], got bfloat16[3, 32]"):
        layer(random(3, 32, device=device))
    with refused("input: expected the module's type, bfloat16, which .to() changes, got float16"):
        layer(random(3, 64, dtype=torch.float16, device=device))
    with refused("K to be a multiple of 16, got bfloat16[48, 40]"):
        st.Linear.from_linear(plain_linear(k=40, device=device), "nvfp4")
    with refused("bias: expected [48], got bfloat16[3]"):
        st.Linear(random(48, 64), random(3))
    with refused("weight: expected finite values"):
        layer.overwrite_(torch.full((48, 64), torch.nan))
    with refused("weight: expected nvfp4[48, 64], got nvfp4[32, 64]"):
        layer.overwrite_(random(32, 64))
    with pytest.raises(sluice.Error, match="nvfp4"):
        st.Linear.from_linear(plain_linear(), "nvfp5")
    if device == "cuda":
        with refused("input: expected a tensor on cuda:0, got one on cpu"):
            layer(random(3, 64))


def test_a_backward_pass_raises(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    x = random(3, 64, device=device).requires_grad_()
    with pytest.raises(RuntimeError, match="for inference"):
        (layer(x).sum() + x.sum()).backward()
    with pytest.raises(RuntimeError, match="for inference"):
        layer.requires_grad_()(x.detach()).sum().backward()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight[3].copy_(weight[2]),
        lambda weight: weight.T.__setitem__(0, 1),
        lambda weight: weight.chunk(2)[0].zero_(),
        lambda weight: setattr(weight, "data", torch.zeros(48, 64)),
    ],
)
def test_a_write_to_the_weight_is_never_lost_in_silence(write):
    with refused("overwrite_()"):
        write(st.Linear.from_linear(plain_linear(), "nvfp4").weight)


def test_quantize_converts_a_model_and_says_what_it_kept(device):
    shared = plain_linear(64)
    layers = {"q_proj": plain_linear(seed=1), "k_proj": plain_linear(seed=2), "a": shared}
    layers |= {"b": shared, "odd": plain_linear(k=40), "lm_head": plain_linear()}
    layers |= {"mine": plain_linear(), "hooked": plain_linear()}
    layers["k_proj"].weight.data *= 3
    layers["hooked"].register_forward_hook(lambda module, inputs, output: 2 * output)
    model = nn.ModuleDict(layers).to(device)
    with pytest.warns(UserWarning) as caught:
        assert st.quantize_(model, "nvfp4", ignore=["mi*"]) is model
    assert [str(each.message) for each in caught] == [
        "Sluice did not convert odd: nvfp4 needs K to be a multiple of 16",
        "Sluice did not convert hooked: it has hooks",
    ]
    converted = {name for name, each in model.items() if isinstance(each, st.Linear)}
    assert converted == {"q_proj", "k_proj", "a", "b"} == layers.keys() - model.sluice_kept.keys()
    assert model["a"] is model["b"]
    scales = [model[name].state_dict()["weight_global_scale"] for name in ("q_proj", "k_proj")]
    assert scales[0] == scales[1]
    assert_near(model["q_proj"].weight, layers["q_proj"].weight, 0.13)
    with pytest.warns(UserWarning, match="already on Sluice, in nvfp4"):
        st.quantize_(nn.Sequential(model["a"]), "fp8")


@pytest.mark.parametrize(
    ("forward", "is_linear"),
    [
        (lambda self, x: x @ self.weight.T + self.bias, True),
        (lambda self, x: x @ self.weight.T, False),
        (lambda self, x: (x @ self.weight.T + self.bias).clamp_(max=1e4), False),
        (lambda self, x: (nn.Linear.forward(self, x), None), False),
        (lambda self, x, scale: scale * nn.Linear.forward(self, x), False),
    ],
)
@pytest.mark.filterwarnings("ignore:Sluice did not convert")
def test_a_subclass_is_converted_only_if_it_computes_the_same(forward, is_linear):
    model = nn.Sequential(type("Own", (nn.Linear,), {"forward": forward})(64, 48))
    assert isinstance(st.quantize_(model, "fp8")[0], st.Linear) == is_linear


@pytest.mark.filterwarnings("ignore:Sluice did not convert")
def test_a_parent_that_reads_the_weights_still_works(device):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=device).eval()
    x = random(2, 5, 64, dtype=torch.float32, device=device)
    with torch.no_grad():
        before = model(x)
        assert_near(st.quantize_(model, "fp8")(x), before, 0.03)
    assert isinstance(model.linear1, st.Linear)


def test_relu2_and_a_soft_cap_end_the_gemm(device):
    layer = st.Linear.from_linear(plain_linear(device=device), "nvfp4")
    x = random(3, 64, device=device)
    exact = x.double() @ layer.dequantize(torch.float32).double().T + layer.bias
    assert_near(layer(x, activation="relu2"), exact.relu() ** 2)
    assert_near(layer(x, soft_cap=0.5), 0.5 * (exact / 0.5).tanh())
    assert_near(layer(x), exact)
    with refused("activation: expected relu2 or None, got 'gelu'"):
        layer(x, activation="gelu")
