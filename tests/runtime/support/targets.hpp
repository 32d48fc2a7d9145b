#pragma once

#include <gmock/gmock.h>

#include <optional>
#include <vector>

#include "runtime/support/fake_driver.hpp"
#include "sluice/sluice.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {

using Ints = std::vector<int>;
using AddKernel = Kernel<int*, const int*, int, int>;

constexpr ErrorCode kInvalidArgument = ErrorCode::InvalidArgument;
constexpr LaunchConfig kOneWarp{.block = {32}};

struct AddArguments {
  int* output;
  const int* input;
  int count;
  int amount;
};

/// These kernels, or on the fake driver their twins:
///   add(output, input, count, amount), one element a thread
///   add_struct(AddArguments)
///   stall(), which keeps its stream busy for long enough that the host gets ahead
Module load_test_kernels(const Context& context);

Buffer<int> upload(const Stream& stream, const Ints& values);
Ints download(const Stream& stream, const TensorView& view);

enum class Target { kHost, kFake, kGpu };
std::string target_name(const testing::TestParamInfo<Target>& info);

/// With the fake driver, each test also checks that it broke no rule and left nothing behind.
class OnTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] Context context() const { return stream_.context(); }
  [[nodiscard]] bool is_host() const { return GetParam() == Target::kHost; }
  [[nodiscard]] const Module& module() const { return module_.at(0); }
  [[nodiscard]] AddKernel add() const { return {module(), "add"}; }
  /// Work enqueued after this is still waiting when the host goes on.
  void stall(const Stream& stream) const;

  /// Of the default pool, once all work has ended, and less what was in use before the test.
  [[nodiscard]] int64_t settled_bytes() const;

  /// For tests that fill caches which last for the process.
  bool may_leak = false;

 private:
  std::optional<FakeDriver> fake_;
  Stream stream_ = Context::host().create_stream();
  std::vector<Module> module_;  // None on the host.
  int64_t bytes_before_ = 0;
};

#define SLUICE_ON_TARGETS(Suite, ...) \
  class Suite : public OnTarget {};   \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), target_name)
#define SLUICE_ON_ALL(Suite) SLUICE_ON_TARGETS(Suite, Target::kHost, Target::kFake, Target::kGpu)
#define SLUICE_ON_CUDA(Suite) SLUICE_ON_TARGETS(Suite, Target::kFake, Target::kGpu)

}  // namespace sluice::test
