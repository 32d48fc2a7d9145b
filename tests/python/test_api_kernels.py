"""The compiler, and users' own kernels."""

import ctypes
import struct

import numpy as np
import pytest
from api_support import random, refused, sluice, torch

ErrorCode = sluice.ErrorCode

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T>
__global__ void scale(T* out, const T* in, float factor, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = T(float(in[i]) * factor);
}

extern "C" __global__ void echo(double* out, bool a, signed char b, unsigned short c, long long d,
                                __half e, __nv_bfloat16 f, double g, const void* h) {
  const double values[] = {double(a), double(b), double(c), double(d), float(e), float(f), g,
                           double(h == nullptr)};
  for (int i = 0; i < 8; ++i) out[i] = values[i];
}

struct Target { float* out; float value; };
extern "C" __global__ void store(Target target) { target.out[threadIdx.x] = target.value; }

extern "C" { __device__ unsigned sizes[4]; }
extern "C" __global__ void measure() {
  sizes[0] = gridDim.y;
  sizes[1] = blockDim.z;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(sizes[2]));
}

struct alignas(64) Map { unsigned char bytes[128]; };
extern "C" __global__ void dump(const __grid_constant__ Map map, unsigned char* out) {
  out[threadIdx.x] = map.bytes[threadIdx.x];
}
"""
SCALE = "scale<__nv_bfloat16>"


class Target(ctypes.Structure):
    _fields_ = [("out", ctypes.c_void_p), ("value", ctypes.c_float)]


@pytest.fixture
def module(cuda):
    return sluice.Compiler.shared().load(cuda, text=SOURCE, instantiations=[SCALE])


@pytest.fixture
def scale(module):
    return sluice.Kernel(module, SCALE, ["bf16*", "const bf16*", "f32", "i32"])


@pytest.fixture
def stream(cuda):
    return sluice.Stream.wrap(torch.cuda.current_stream())


def test_a_source_compiles_once_with_no_gpu(tmp_path):
    compiler = sluice.Compiler(cache_directory=tmp_path)
    first, second = (
        compiler.compile("sm_90a", text=SOURCE, instantiations=[SCALE]) for _ in range(2)
    )
    assert first.image.startswith(b"\x7fELF") and first.image == second.image
    assert first.symbols[SCALE].encode() in first.image
    statistics = compiler.statistics()
    assert (statistics.hits, statistics.misses, compiler.cache_directory()) == (1, 1, tmp_path)
    (tmp_path / "kernel.cubin").write_bytes(first.image)
    assert sluice.Binary.read(tmp_path / "kernel.cubin").image == first.image


def test_headers_and_options_reach_the_compiler():
    binary = sluice.Compiler(max_cache_bytes=0).compile(
        "compute_90",
        text='#include "name.h"\nextern "C" __global__ void NAME() {}',
        headers={"name.h": "#define NAME CHOSEN"},
        options=["-DCHOSEN=picked"],
    )
    assert b".entry picked" in binary.image


def test_a_compile_error_carries_the_log():
    with refused("mine.cu(1): error", ErrorCode.CompileFailed):
        sluice.Compiler(max_cache_bytes=0).compile("sm_90a", name="mine.cu", text="nonsense;")


def test_the_host_runs_no_kernels():
    with refused("host", ErrorCode.Unsupported):
        sluice.Module(sluice.Context.host(), sluice.Binary(image=b"code"))


def test_sizes_are_one_to_three_numbers():
    config = sluice.LaunchConfig(grid=np.int64(7), block=[32, 2])
    assert (config.grid, config.block, config.cluster) == ((7, 1, 1), (32, 2, 1), (1, 1, 1))
    for grid in (-1, 2**32, 1.5, (), (1, 1, 1, 1), "12"):
        with pytest.raises(TypeError):
            sluice.LaunchConfig(grid=grid, block=1)


def test_a_kernel_matches_pytorch(stream, scale):
    x = random(1000, device="cuda")
    y = torch.empty_like(x)
    scale.launch(stream, y, x, 0.3, 1000, grid=4, block=256)
    assert torch.equal(y, (x.float() * 0.3).bfloat16())
    assert scale.properties().parameter_sizes == [8, 8, 4, 4]
    assert scale.blocks_per_multiprocessor(256) > 0


def test_numbers_arrive_as_their_types(stream, module):
    signature = ["f64*", "bool", "i8", "u16", "i64", "f16", "bf16", "f64", "const void*"]
    values = [True, -128, 65535, -(2**40), 1.5, -3, 0.1]
    out = torch.zeros(8, dtype=torch.float64, device="cuda")
    sluice.Kernel(module, "echo", signature).launch(stream, out, *values, None, grid=1, block=1)
    assert out.tolist() == [*values, 1]


def test_an_untyped_launch_takes_sized_values(stream, module):
    x = random(32, device="cuda")
    y = torch.empty_like(x)
    function = module.function(SCALE)
    function.launch(stream, y, x, np.float32(2), struct.pack("i", 32), grid=1, block=32)
    assert torch.equal(y, 2 * x)
    with refused("argument 2: expected a value with a size"):
        function.launch(stream, y, x, 2.0, np.int32(32), grid=1, block=32)
    with refused("argument 2: expected 4 bytes, got 8"):
        function.launch(stream, y, x, np.float64(2), np.int32(32), grid=1, block=32)


def test_a_struct_brings_its_memory(stream, module):
    out = torch.zeros(4, device="cuda")
    target = sluice.Argument(Target(out.data_ptr(), 7), memory=[out])
    sluice.Kernel(module, "store", ["struct"]).launch(stream, target, grid=1, block=4)
    assert out.tolist() == [7] * 4


def test_launch_sizes_reach_the_kernel(stream, module):
    module.function("measure").launch(stream, grid=(1, 3), block=(1, 1, 5), shared_bytes=65536)
    sizes = module.variable("sizes").reinterpret(sluice.DType.I32, [4])
    assert torch.from_dlpack(sizes).tolist() == [3, 5, 65536, 0]


def test_a_tensor_map_is_passed_by_value(cuda, stream, module):
    if cuda.properties().compute_capability < 90:
        pytest.skip("this test needs sm_90")
    tensor, out = random(64, 64, device="cuda"), torch.zeros(128, dtype=torch.uint8, device="cuda")
    tiles = sluice.TensorMap(tensor, box=[8, 64], swizzle=sluice.Swizzle.Bytes128)
    dump = sluice.Kernel(module.function("dump"), ["tensor_map", "u8*"])
    dump.launch(stream, tiles, out, grid=1, block=128)
    assert bytes(out.tolist()) == tiles.bytes() != sluice.TensorMap(tensor, box=[8, 64]).bytes()
    with refused("argument 0: expected a TensorMap"):
        dump.launch(stream, tensor, out, grid=1, block=128)


def test_a_wrong_signature_is_refused(module):
    for signature, text in [
        (["bf16*"], "expected 4 arguments, got 1"),
        (["bf16*", "bf16*", "f64", "i32"], "argument 2: expected 4 bytes, got 8"),
        (["bf16*", "bf16*", "float", "i32"], "got 'float'"),
    ]:
        with refused(text):
            sluice.Kernel(module, SCALE, signature)
    with refused("absent", ErrorCode.MissingKernel):
        sluice.Kernel(module, "absent", [])


def test_wrong_arguments_are_refused_before_anything_runs(stream, scale):
    x, y = random(32, device="cuda"), torch.zeros(32, dtype=torch.bfloat16, device="cuda")
    for arguments, text in [
        ((y, x, 2), "expected 4 arguments, got 3"),
        ((y, x.float(), 2, 32), "argument 1: expected bf16, got f32[32]"),
        ((y, 5, 2, 32), "argument 1: expected a DLPack tensor, got int"),
        ((y, x, "2", 32), "argument 2: expected f32, got '2'"),
        ((y, x, 2, 32.0), "argument 3: expected i32, got 32.0"),
        ((y, x, 2, np.float32(31.5)), "argument 3: expected i32"),
        ((y, x, 2, 2**31), "argument 3: expected i32, got 2147483648"),
    ]:
        with refused(f"{SCALE}: {text}"):
            scale.launch(stream, *arguments, grid=1, block=32)
    with refused("argument 1: expected it on cuda:0", ErrorCode.ContextMismatch):
        scale.launch(stream, y, x.cpu(), 2, 32, grid=1, block=32)
    assert not y.any()


def test_a_captured_launch_is_updated(cuda, stream, scale):
    x, side = random(64, device="cuda"), cuda.create_stream()
    y = torch.zeros_like(x)
    graph, other = (
        side.capture(lambda: scale.launch(side, y, x, 2, 32, grid=1, block=32)) for _ in range(2)
    )
    node = graph.find_kernel(SCALE)
    assert (node.function(), node.captured_config().block) == (scale, (32, 1, 1))
    graph.launch(stream)
    assert torch.equal(y[:32], 2 * x[:32]) and not y[32:].any()
    scale.update(graph, node, y, -x, 4, 64, grid=2, block=32)
    torch.ones_like(x)  # It would take the place of -x, had the graph let go.
    graph.launch(stream)
    assert torch.equal(y, -4 * x)
    with refused("node: expected one of this graph", ErrorCode.ForeignNode):
        scale.update(other, node, y, x, 4, 64, grid=2, block=32)
