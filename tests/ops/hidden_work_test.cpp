// Making and running a plan does nothing that another thread, or a busy GPU, would notice.

#include <atomic>
#include <thread>

#include "runtime/support/foreign.hpp"
#include "support/contexts.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

using HiddenWorkOnGpu = OnGpu;

TEST_F(HiddenWorkOnGpu, AnotherThreadMaySynchroniseTheDeviceWhilePlansAreMade) {
  std::atomic<bool> is_done = false;
  std::atomic<int> failures = 0;
  std::thread waiter([&] {
    const cuda::CurrentContext scope(raw_context(context()));
    while (!is_done) {
      failures += cuda::driver().cuCtxSynchronize() != CUDA_SUCCESS ? 1 : 0;
      try {
        context().synchronize();
      } catch (const Error&) {
        ++failures;
      }
    }
  });
  for (const int64_t n : {256, 1000, 4096}) {
    EXPECT_NO_THROW(
        LinearPlan(stream(), {.weight = {WeightFormat::BF16, n, 512}, .max_rows = 2048}));
    EXPECT_NO_THROW(MatmulPlan(stream(), {.max_batch = 3, .max_rows = 512, .n = n, .k = 64}));
  }
  is_done = true;
  waiter.join();
  EXPECT_EQ(failures, 0);
}

// Loading a kernel waits for the device, so cuBLASLt's must be loaded when the plan is made.
TEST_F(HiddenWorkOnGpu, TheFirstCallsOfAPlanDoNotWaitForTheDevice) {
  const Module module = Compiler::shared().load(context(), {.text = R"(
extern "C" __global__ void hold(const volatile int* released) {
  for (const long start = clock64(); *released == 0 && clock64() - start < 8'000'000'000;) {}
})"});
  const Kernel<const int*> hold(module, "hold");
  const PinnedBuffer released = context().allocate_pinned(DType::I32, {1});
  for (const auto& [n, k] : {std::pair{4096, 4096}, {1000, 14336}, {28672, 2880}}) {
    constexpr int64_t kMostRows = 4096;
    const PackedWeight weight = pack(stream(), {.codes = stream().allocate(DType::BF16, {n, k})});
    const LinearPlan plan(stream(), {.weight = weight.spec(), .max_rows = kMostRows});
    wait_for_kernels();  // With a cold cache, ours would be loaded by the first calls.
    const TensorView input = stream().allocate(DType::BF16, {kMostRows, k});
    const TensorView output = stream().allocate(DType::BF16, {kMostRows, n});
    volatile int& flag = released.wait_for<int>()[0];
    flag = 0;
    hold.launch(stream(), {}, released.view());
    const Event let_go = stream().record();
    for (int64_t rows = 1; rows <= kMostRows; rows += 1 + rows / 8) {
      plan.execute(
          stream(),
          {.input = input.slice(0, 0, rows), .weight = weight, .output = output.slice(0, 0, rows)});
    }
    EXPECT_FALSE(let_go.is_done()) << n << " x " << k;
    flag = 1;
    stream().synchronize();
  }
}

}  // namespace
}  // namespace sluice::test
