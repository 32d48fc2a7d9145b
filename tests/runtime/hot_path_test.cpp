#include <cstdlib>
#include <new>

#include "runtime/support/targets.hpp"

namespace {
thread_local int64_t heap_allocations = 0;
}

// These replace the whole test program's.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  if (!sluice::test::fake::this_thread().in_driver) ++heap_allocations;
  return std::malloc(size);
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

namespace sluice::test {
namespace {

SLUICE_ON_TARGETS(HotPath, Target::kFake);

int64_t allocations_in_second_call(const std::function<void()>& call) {
  call();
  const int64_t before = heap_allocations;
  call();
  return heap_allocations - before;
}

TEST_P(HotPath, LaunchesDoNotAllocate) {
  const auto buffer = upload(context().create_stream(), {0});
  const AddKernel kernel = add();
  const auto launch = [&] { kernel.launch(stream(), {}, buffer, buffer.view(), 1, 1); };
  const Graph graph = stream().capture(launch);
  EXPECT_EQ(allocations_in_second_call(launch), 0);
  EXPECT_EQ(allocations_in_second_call([&] { graph.launch(stream()); }), 0);
  EXPECT_GT(allocations_in_second_call([&] { (void)stream().record(); }), 0);
}

TEST_P(HotPath, APlanExecutesWithoutAllocating) {
  may_leak = true;
  const LinearOperands operands{
      .input = stream().allocate(DType::BF16, {1, 64}),
      .weight = pack(stream(), {.format = WeightFormat::NVFP4,
                                .codes = stream().allocate(DType::U8, {64, 32}),
                                .scales = stream().allocate(DType::E4M3, {64, 4})}),
      .output = stream().allocate(DType::BF16, {1, 64})};
  const LinearPlan plan(stream(), {.weight = operands.weight.spec(), .max_rows = 1});
  const int64_t device_bytes = context().memory_pool().statistics().peak_used_bytes;
  EXPECT_EQ(allocations_in_second_call([&] { plan.execute(stream(), operands); }), 0);
  EXPECT_EQ(context().memory_pool().statistics().peak_used_bytes, device_bytes);
}

}  // namespace
}  // namespace sluice::test
