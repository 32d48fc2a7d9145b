// What only a real device can show.

#include <numeric>

#include "runtime/support/targets.hpp"
#include "support/host_tensors.hpp"
#include "support/temp_folder.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_TARGETS(Hardware, Target::kGpu);

class Hopper : public OnTarget {
  void SetUp() override {
    OnTarget::SetUp();
    if (IsSkipped() || context().properties().compute_capability >= 90) return;
    GTEST_SKIP() << "this test needs sm_90 or newer";
  }
};
INSTANTIATE_TEST_SUITE_P(, Hopper, testing::Values(Target::kGpu), target_name);

constexpr const char* kStore = R"(extern "C" __global__ void store(int* out) { *out = 42; })";

Module load(const Context& context, const Source& source) {
  return Compiler::shared().load(context, source);
}

TEST_P(Hardware, RunsATemplateOnBf16) {
  const Module code = load(context(), {.text = R"(#include <cuda_bf16.h>
__device__ int bias;
template <class T, int kFactor>
__global__ void scale(T* values) { values[threadIdx.x] = float(values[threadIdx.x]) * kFactor + bias; })",
                                       .instantiations = {"scale<__nv_bfloat16, 3>"}});
  const TensorView values = to_device(stream(), filled(DType::BF16, {2}, 1.5));
  stream().fill(code.variable("bias").reinterpret(DType::I32, {1}), 10);
  Kernel<BFloat16*>(code, "scale<__nv_bfloat16, 3>").launch(stream(), {.block = {2}}, values);
  EXPECT_EQ(values_of(to_host(stream(), values)), (Values{14.5, 14.5}));
  EXPECT_THAT([&] { (void)code.variable("x"); }, fails_with(ErrorCode::MissingKernel, "variable"));
}

TEST_P(Hardware, LoadsPrecompiledPtxAndCubins) {
  const TempFolder folder;
  for (const std::string& target :
       {std::string("compute_80"), context().properties().architecture()}) {
    const auto file =
        folder.write(target, Compiler::shared().compile({.text = kStore}, target).image);
    const auto buffer = upload(stream(), {0});
    Kernel<int*>(Module(context(), Binary::read(file)), "store").launch(stream(), {}, buffer);
    EXPECT_EQ(download(stream(), buffer), Ints{42}) << target;
  }
}

TEST_P(Hardware, SaysWhyABinaryDoesNotLoad) {
  const char* other = context().properties().compute_capability < 90 ? "sm_90" : "sm_80";
  const Binary foreign = Compiler::shared().compile({.text = kStore}, other);
  EXPECT_THAT([&] { Module(context(), foreign); },
              fails_with(ErrorCode::Unsupported, "another architecture"));
  Binary ptx = Compiler::shared().compile({.text = kStore}, "compute_80");
  ptx.image.replace(ptx.image.find("ret;"), 4, "nonsense;");
  EXPECT_THAT([&] { Module(context(), ptx); }, fails_with(ErrorCode::CompileFailed, "nonsense"));
}

TEST_P(Hardware, AKernelMayTakeAllSharedMemory) {
  const Kernel<int*, int> kernel(load(context(), {.text = R"(
extern "C" __global__ void last(int* out, int count) {
  extern __shared__ int words[];
  if (threadIdx.x == 1) words[count - 1] = count;
  __syncthreads();
  if (threadIdx.x == 0) *out = words[count - 1];
})"}),
                                 "last");
  const int bytes = kernel.properties().max_dynamic_shared_bytes;
  EXPECT_EQ(bytes, context().properties().shared_bytes_per_block);
  EXPECT_EQ(kernel.blocks_per_multiprocessor(32, bytes), 1);
  EXPECT_GT(kernel.blocks_per_multiprocessor(32), 1);
  const auto buffer = upload(stream(), {0});
  kernel.launch(stream(), {.block = {32}, .shared_bytes = static_cast<uint32_t>(bytes)}, buffer,
                bytes / 4);
  EXPECT_EQ(download(stream(), buffer), Ints{bytes / 4});
}

TEST_P(Hardware, AForkThatIsNotJoinedFailsAndLeavesBothStreamsUsable) {
  const Stream side = context().create_stream();
  const auto buffer = upload(stream(), {1});
  const auto fork = [&] {
    side.wait(stream().record());
    side.fill(buffer, 2);
  };
  EXPECT_THAT([&] { (void)stream().capture(fork); }, fails_with(ErrorCode::InvalidCapture, "join"));
  EXPECT_EQ(download(side, buffer), Ints{1});
  EXPECT_EQ(download(stream(), buffer), Ints{1});
}

TEST_P(Hardware, CopiesAndFillsReachPastTwoToThe31) {
  constexpr int64_t kPitch = (int64_t{1} << 29) + 8;
  if (context().free_memory_bytes() < 16 * kPitch) GTEST_SKIP() << "this test needs 8 GB";
  const TensorView matrix =
      stream().allocate(DType::I32, {3, kPitch}, context().create_memory_pool());
  stream().fill(matrix, 1);
  stream().fill(matrix.slice(1, kPitch - 1, kPitch), 2);
  EXPECT_EQ(download(stream(), matrix.slice(1, kPitch - 2, kPitch)), (Ints{1, 2, 1, 2, 1, 2}));

  const auto longs = Buffer<int>(matrix).reinterpret<int64_t>();
  const auto last = longs.slice(longs.size() - 1, longs.size()).reinterpret<int>();
  stream().fill(longs, 3);
  EXPECT_EQ(download(stream(), last), (Ints{3, 0}));
  stream().capture([&] { stream().fill(longs, -4); }).launch(stream());
  EXPECT_EQ(download(stream(), last), (Ints{-4, -1}));
}

TEST_P(Hopper, AnUpdateKeepsTheCluster) {
  const Kernel<int*> kernel(load(context(), {.text = R"(
extern "C" __global__ void rank(int* out) { out[blockIdx.x] = __clusterRelativeBlockRank(); })"}),
                            "rank");
  const auto buffer = upload(stream(), Ints(6, -1));
  const Graph graph =
      stream().capture([&] { kernel.launch(stream(), {.grid = {2}, .cluster = {2}}, buffer); });
  kernel.update(graph, graph.find_kernel("rank"), {.grid = {6}, .cluster = {2}}, buffer);
  graph.launch(stream());
  EXPECT_EQ(download(stream(), buffer), (Ints{0, 1, 0, 1, 0, 1}));
  EXPECT_THAT([&] { kernel.update(graph, graph.find_kernel("rank"), {.grid = {6}}, buffer); },
              fails_with(kInvalidArgument, "cluster: expected the captured [2, 1, 1]"));
}

TEST_P(Hopper, DependentLaunchesKeepTheirOrderInAnUpdatedGraph) {
  const Kernel<int*, int> kernel(load(context(), {.text = R"(
extern "C" __global__ void append(int* number, int digit) {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const int before = *number;
  __nanosleep(20000);
  *number = before * 10 + digit;
})"}),
                                 "append");
  // From a busy stream, so that the graph also has to wait for the allocation.
  const Stream other = context().create_stream();
  stall(other);
  const auto number = other.allocate<int>(1);
  const auto chain = [&] {
    stream().fill(number, 0);
    for (const int digit : {1, 2, 3}) kernel.launch(stream(), {.dependent = true}, number, digit);
  };
  const Graph graph = stream().capture(chain);
  chain();
  EXPECT_EQ(download(stream(), number), Ints{123});
  kernel.update(graph, graph.find_kernel("append", 1), {.dependent = true}, number, 7);
  graph.launch(stream());
  EXPECT_EQ(download(stream(), number), Ints{173});
}

TEST_P(Hopper, ATensorMapCopiesABoxWithZerosOutside) {
  const Kernel<int*, TensorMap, int, int> kernel(load(context(), {.text = R"(
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
extern "C" __global__ void fetch(int* out, const __grid_constant__ TensorMap map, int row, int column) {
  __shared__ alignas(128) int box[8];
  __shared__ unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
  asm volatile(
      "{ .reg .pred ready;\n"
      "mbarrier.init.shared.b64 [%1], 1;\n"
      "fence.proxy.async;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 32;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4}], [%1];\n"
      "again: mbarrier.try_wait.parity.shared.b64 ready, [%1], 0;\n"
      "@!ready bra again; }" :: "r"(to), "r"(done), "l"(&map), "r"(column), "r"(row) : "memory");
  for (int i = 0; i < 8; ++i) out[i] = box[i];
})"}),
                                                 "fetch");
  Ints values(32);
  std::iota(values.begin(), values.end(), 0);
  const TensorMap map(upload(stream(), values).view().reshape({4, 8}).slice(1, 0, 6),
                      {.box = {2, 4}});
  const auto box = upload(stream(), Ints(32, -1)).slice(0, 8);
  kernel.launch(stream(), {}, box, map, 1, 4);
  EXPECT_EQ(download(stream(), box), (Ints{12, 13, 0, 0, 20, 21, 0, 0}));
}

/// In a process of its own, which has not touched the device.
template <class Body>
void expect_clean_exit(Body body, const char* message) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((body(), std::exit(0)), testing::ExitedWithCode(0), message);
}

class NewProcess : public testing::Test {
  void SetUp() override {
    if (device_count() == 0) GTEST_SKIP() << "this test needs a GPU";
  }
};

TEST_F(NewProcess, AFaultIsFatalAndTeardownIsSafe) {
  const auto fault = [] {
    const Stream stream = Context::cuda(0).create_stream();
    const auto buffer = upload(stream, {1});
    const Kernel<> kernel(
        load(stream.context(), {.text = R"(extern "C" __global__ void stop() { __trap(); })"}),
        "stop");
    stream.capture([&] { kernel.launch(stream, {}); }).launch(stream);
    try {
      stream.synchronize();
    } catch (const Error& error) {
      std::cerr << name(error.code()) << ": " << error.what();
    }
  };
  expect_clean_exit(fault, "DeviceFatal: .*restart the process");
}

TEST_F(NewProcess, TheFirstAllocationMayComeInACaptureAndBeFreedAtExit) {
  const auto first = [] {
    static TensorView buffer;
    static const Stream stream = Context::cuda(0).create_stream();
    static const Graph graph = stream.capture([] {
      buffer = stream.allocate<int>(1);
      stream.fill(buffer, 7);
    });
    graph.launch(stream);
    std::cerr << "got " << download(stream, buffer)[0];
  };
  expect_clean_exit(first, "got 7");
}

}  // namespace
}  // namespace sluice::test
