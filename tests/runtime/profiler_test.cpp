#include <nvtx3/nvToolsExt.h>

#include <utility>

#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

TEST(Profiler, StartsAndStops) {
  const FakeDriver driver;
  driver.context().start_profiler();
  EXPECT_TRUE(fake::device().profiling);
  driver.context().stop_profiler();
  EXPECT_FALSE(fake::device().profiling);
}

TEST(Profiler, RangesNest) {
  static std::string timeline;
  nvtxInitialize(nullptr);
  // The table in which a profiler puts its own functions.
  auto& hooks = NVTX_VERSIONED_IDENTIFIER(nvtxGlobals);
  const auto before = hooks;
  hooks.nvtxRangePushA_impl_fnptr = [](const char* name) {
    return static_cast<int>(timeline.append(name).append("(").size());
  };
  hooks.nvtxRangePop_impl_fnptr = [] { return static_cast<int>(timeline.append(")").size()); };
  {
    const ProfilerRange outer("step");
    const ProfilerRange inner(std::string("layer"));
  }
  hooks = before;
  EXPECT_EQ(std::exchange(timeline, {}), "step(layer())");
}

}  // namespace
}  // namespace sluice::test
