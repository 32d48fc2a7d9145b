#include "docs/examples.hpp"

namespace sluice::test {
namespace {

using testing::Each;

using RuntimeExample = Example;
SLUICE_ON_EVERY_CONTEXT(RuntimeExample);

TEST_P(RuntimeExample, Streams) {
#define Context ExampleContext
#include "runtime-1.inc"
#undef Context
  EXPECT_LE(urgent.priority(), compute.priority());
}

TEST_P(RuntimeExample, Memory) {
  const Stream& stream = this->stream();
  const Context context = this->context();
  const std::vector<int> tokens{4, 5};
#include "runtime-2.inc"
  EXPECT_EQ(result[1], 5);
  EXPECT_THAT(read(x.slice(0, 0, 32)), Each(1.5));
}

/// These need CUDA's streams or modules.
using CudaExample = Example;
INSTANTIATE_TEST_SUITE_P(, CudaExample, testing::Values(Device::cuda(0)),
                         [](const auto&) { return "Gpu"; });

TEST_P(CudaExample, OtherLibraries) {
  const Context context = this->context();
  const int64_t n = 4;
  const TensorView their_tensor = all({n}, 2, DType::F32);
  const TensorView& a = their_tensor;
  const TensorView& b = their_tensor;
  void* const pointer = their_tensor.data;
  void* const their_stream = stream().native_handle();
  const auto their_kernel = [&](void*, void*, void* handle) {
    context.wrap_stream(handle).fill(a, 3);
  };
  {
#include "runtime-3.inc"
    EXPECT_THAT(read(view), Each(3));
  }
}

TEST_P(CudaExample, Kernels) {
  const Stream& stream = this->stream();
  const Context context = this->context();
  const std::string source = R"(#include <cuda_bf16.h>
extern "C" __global__ void widen(float* y, const __nv_bfloat16* x, int count) {
  if (threadIdx.x < count) y[threadIdx.x] = x[threadIdx.x];
})";
  const uint32_t blocks = 1;
  const int count = 8;
  const TensorView x = all({count}, 3), y = all({count}, 0, DType::F32);
#include "runtime-4.inc"
  EXPECT_THAT(read(y), Each(3));
}

TEST_P(CudaExample, Graphs) {
  const Stream& stream = this->stream();
  const Module module = Compiler::shared().load(
      context(),
      {.text = R"(extern "C" __global__ void add(int* x, int n) { x[threadIdx.x] += n; })"});
  const Kernel<int*, int> add(module, "add");
  const LaunchConfig config{.block = {1}}, larger_config{.block = {2}};
  const TensorView sums = ints({0}), other_sums = ints({0, 0});
#include "runtime-5.inc"
  EXPECT_THAT(fetch_vector<int>(stream, other_sums), Each(2));
}

TEST_P(CudaExample, Compiler) {
  const Context context = this->context();
  const std::string text = R"(#include "tiles.h"
template <class T, int kFactor> __global__ void scale(T* x, int n) { *x *= kFactor * UNROLL + kTile; })";
#include "compiler-1.inc"
  const TensorView x = all({1}, 1, DType::F32);
  scale.launch(stream(), {}, x, 1);
  EXPECT_THAT(read(x), Each(80));
}

using CacheExample = Example;
INSTANTIATE_TEST_SUITE_P(, CacheExample, testing::Values(Device::host()));

TEST_P(CacheExample, FillsACacheWithNoGpu) {
  const Compiler usual = Compiler::shared();
  const LinearSpec spec{.weight = {WeightFormat::BF16, 64, 64}, .max_rows = 1};
  const Source own_source{.text = "__global__ void nothing() {}"};
#include "compiler-2.inc"
  Compiler::set_shared(usual);
  EXPECT_FALSE(std::filesystem::is_empty("kernels"));
}

}  // namespace
}  // namespace sluice::test
