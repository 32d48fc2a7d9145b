"""Linear and Experts are saved, copied, moved and overwritten as any module is."""

import copy
import gc
import io
import pickle

import pytest
from api_support import random, refused, sluice, torch
from torch_support import (
    QUANTIZED,
    assert_near,
    int4_parts,
    plain_linear,
    random_experts,
    random_routes,
    st,
)

KINDS = [*QUANTIZED, "bf16", "int4", "joined", "experts", "experts bf16"]


def make(kind, device, seed=0):
    """A module and its inputs."""
    if kind.startswith("experts"):
        return random_experts(device, kind[8:] or "nvfp4", seed=seed), random_routes(device)
    if kind == "int4":
        parts, _ = int4_parts("GPTQ", 48, 64, 32, act_order=True)
        parts["codes"] += seed
        layer = st.Linear.from_codes("int4", device=device, **parts)
    elif kind == "joined":
        parts = [st.quantize(random(24, 64, seed=seed + i) * 10**i, "nvfp4") for i in range(2)]
        layer = st.Linear(parts, device=device)
    else:
        layer = st.Linear.from_linear(plain_linear(seed=seed, device=device), kind)
    return layer, (random(3, 64, device=device),)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads_in_place(device, kind):
    (source, inputs), (target, _) = make(kind, device), make(kind, device, seed=10)
    addresses = [each.data_ptr() for each in target.buffers()]
    assert not torch.equal(target(*inputs), source(*inputs))
    target.load_state_dict(through_a_file(source.state_dict()))
    assert torch.equal(target(*inputs), source(*inputs))
    assert addresses == [each.data_ptr() for each in target.buffers()]


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_whole_and_apart(device, kind):
    module, inputs = make(kind, device)
    before = module(*inputs)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    copies.append(through_a_file(module, weights_only=False))
    on_cpu = through_a_file(module, weights_only=False, map_location="cpu")
    module.load_state_dict(make(kind, device, seed=10)[0].state_dict())
    for each in copies:
        assert torch.equal(each(*inputs), before)
    assert_near(on_cpu(*(each.cpu() for each in inputs)), before)


@pytest.mark.parametrize("kind", KINDS)
def test_it_moves_between_devices_and_types(device, kind):
    module, (x, *others) = make(kind, device)
    before, state = module(x, *others), module.state_dict()
    assert torch.equal(module.cpu().to(device)(x, *others), before)
    half = module.half()(x.half(), *others)
    assert half.dtype == torch.float16
    assert_near(half, before)
    module.bfloat16().to("meta").to_empty(device=device).load_state_dict(state)
    assert torch.equal(module(x, *others), before)
    with refused("dtype: expected bfloat16, float16 or float32, got torch.float64"):
        module.double()


@pytest.mark.parametrize("format_", QUANTIZED)
def test_a_state_dict_is_a_checkpoint_that_sluice_reads(tmp_path, format_):
    layer = st.Linear.from_linear(plain_linear(256, 256), format_)
    state = torch.nn.ModuleDict({"up": layer}).state_dict()
    pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
    assert torch.equal(st.Linear.from_checkpoint(tmp_path, "up").weight, layer.weight)


def test_experts_state_dict_is_a_checkpoint_too(tmp_path):
    experts, inputs = make("experts", "cpu")
    state = torch.nn.ModuleDict({"experts": experts}).state_dict()
    pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
    assert torch.equal(st.Experts.from_checkpoint(tmp_path, "experts")(*inputs), experts(*inputs))


def test_a_plain_state_dict_is_quantised_as_it_loads(device):
    (layer, (x,)), plain = make("nvfp4", device), plain_linear(seed=10)
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(layer(x), make("nvfp4", device, seed=10)[0](x))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("weight_global_scale"), "with weight_global_scale"),
        (lambda state: state.pop("weight_scale"), "with weight_scale"),
        (lambda state: state.update(weight_scale=torch.ones(48, 4)), "scales"),
        (lambda state: state.update(bias=torch.ones(3)), "bias"),
        (lambda state: state.update(make("fp8", "cpu")[0].state_dict()), "weight"),
    ],
)
def test_a_bad_state_dict_is_named_and_changes_nothing(device, edit, message):
    layer, (x,) = make("nvfp4", device)
    before, state = layer(x), make("nvfp4", device, seed=10)[0].state_dict()
    edit(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer(x), before)


def test_a_state_dict_shares_nothing_with_its_module(device):
    layer, _ = make("nvfp4", device)
    before = layer.dequantize()
    for tensor in layer.state_dict().values():
        tensor.view(torch.uint8).zero_()
    assert torch.equal(layer.dequantize(), before)


def test_the_legacy_file_format_is_refused_and_not_misread():
    file = io.BytesIO()
    torch.save(make("nvfp4", "cpu")[0], file, _use_new_zipfile_serialization=False)
    file.seek(0)
    with refused("torch.save's zip format"):
        torch.load(file, weights_only=False)


def test_the_gpu_holds_one_copy(cuda):
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = st.Linear.from_linear(plain_linear(2048, 2048, device="cuda"), "nvfp4")
    state = layer.state_dict()
    assert torch.cuda.memory_allocated() - before < 1.02 * 2048 * 2048 * 9 / 16
    del state
    layer.cpu()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("kind", ["nvfp4", "bf16", "experts"])
def test_a_captured_graph_sees_what_is_overwritten(cuda, kind):
    (module, inputs), (other, _) = make(kind, "cuda"), make(kind, "cuda", seed=10)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(*inputs)
    graph.replay()
    before = output.clone()
    if kind == "experts":
        module.overwrite_(int(inputs[1][0, 0]), **other.expert(0))
    else:
        module.overwrite_(other.matrices())
    graph.replay()
    assert torch.equal(output, module(*inputs))
    assert not torch.equal(output, before)
    sluice.torch.synchronize()
