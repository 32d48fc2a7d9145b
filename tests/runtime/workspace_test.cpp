// Who shares a workspace with whom, read from the records of launches.

#include <cstring>
#include <set>
#include <thread>

#include "ops/quantize/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

/// Its plan finds a tensor's scale, for which it has two counters in the workspace.
class Workspaces : public OnTarget {
 protected:
  Workspaces() { may_leak = true; }

  [[nodiscard]] QuantizePlan new_plan() const { return {stream(), {WeightFormat::NVFP4, 64, 8}}; }

  /// Executes, and gives the address of the counters.
  [[nodiscard]] const void* counters(const QuantizePlan& plan, const Stream& on) const {
    device::QuantizeArguments arguments{};
    std::vector<std::string_view> kernels;
    const std::function<void(const LaunchRecord&)> observer = [&](const LaunchRecord& launch) {
      kernels.push_back(launch.kernel);
      EXPECT_TRUE(launch.config.dependent);
      std::memcpy(&arguments, launch.arguments.data(), sizeof(arguments));
    };
    const auto part = [&](DType dtype, const Dims& shape) { return on.allocate(dtype, shape); };
    launch_observer = &observer;
    plan.execute(on, {part(DType::BF16, {8, 64}),
                      {WeightFormat::NVFP4, part(DType::U8, {8, 32}), part(DType::E4M3, {8, 4}),
                       part(DType::F32, {1})}});
    launch_observer = nullptr;
    EXPECT_THAT(kernels, testing::ElementsAre("sluice_survey_tensor", "sluice_quantize_runs"));
    EXPECT_EQ(arguments.rows, 8);
    return arguments.survey;
  }
};
INSTANTIATE_TEST_SUITE_P(, Workspaces, testing::Values(Target::kFake, Target::kGpu), target_name);

TEST_P(Workspaces, PlansOnOneStreamShareOneAndStreamsDoNot) {
  const QuantizePlan first = new_plan(), second = new_plan();
  const Stream other = context().create_stream();
  EXPECT_EQ(counters(first, stream()), counters(second, stream()));
  EXPECT_EQ(counters(first, other), counters(second, other));
  EXPECT_NE(counters(first, stream()), counters(first, other));
}

TEST_P(Workspaces, AStreamsIsAsLargeAsItsLargestPlansAndGoesWithThem) {
  const auto plan_for = [&](int64_t k) {
    return LinearPlan(stream(), {{WeightFormat::NVFP4, 64, k, DType::E2M1}, 1});
  };
  {
    const std::array plans{plan_for(1 << 12), plan_for(1 << 16), plan_for(1 << 14)};
    EXPECT_EQ(plans[1].workspace_bytes(), 2 << 16);
    EXPECT_EQ(settled_bytes(), plans[1].workspace_bytes());
  }
  EXPECT_EQ(settled_bytes(), 0);
}

TEST_P(Workspaces, APlanMadeInACaptureTakesTheGraphs) {
  const void* captured = nullptr;
  const Graph graph = stream().capture([&] { captured = counters(new_plan(), stream()); });
  graph.launch(stream());
  EXPECT_NE(counters(new_plan(), stream()), captured);
}

TEST_P(Workspaces, EachBranchOfEachGraphHasItsOwn) {
  const QuantizePlan plan = new_plan();
  const Stream side = context().create_stream();
  std::set<const void*> seen{counters(plan, stream())};
  const auto branches = [&] {
    side.wait(stream().record());
    for (const Stream* on : {&stream(), &side, &stream()}) seen.insert(counters(plan, *on));
    stream().wait(side.record());
  };
  const Graph ours = stream().capture(branches);
  const ForeignGraph theirs(stream(), branches);
  EXPECT_EQ(seen.size(), 5);
  ours.launch(side);
  theirs.launch(stream());
}

TEST_P(Workspaces, GraphsCanShareAStreamsButBranchesCannot) {
  const QuantizePlan plan = new_plan();
  const Stream side = context().create_stream();
  const void* own = counters(plan, stream());
  const auto shared = [&] {
    side.share_workspace(stream());
    EXPECT_EQ(counters(plan, side), own);
  };
  side.capture(shared).launch(side);
  ForeignGraph(side, shared).launch(side);
  const auto both = [&] {
    shared();
    stream().wait(side.record());
    EXPECT_THAT([&] { stream().share_workspace(stream()); },
                fails_with(ErrorCode::StreamMismatch, "another branch"));
    side.wait(stream().record());
  };
  (void)side.capture(both);
  EXPECT_THAT([&] { side.share_workspace(stream()); },
              fails_with(ErrorCode::InvalidCapture, "expected a stream that is capturing"));
}

TEST_P(Workspaces, AGraphThatSharesOneWaitsForItsLastUser) {
  const QuantizePlan plan = new_plan();
  const Stream side = context().create_stream();
  const Graph graph = side.capture([&] {
    side.share_workspace(stream());
    (void)counters(plan, side);
  });
  graph.launch(side);
  context().synchronize();
  stall(stream());
  const Event stalled = stream().record();
  (void)counters(plan, stream());
  graph.launch(side);
  side.synchronize();
  EXPECT_TRUE(stalled.is_done());
}

TEST_P(Workspaces, APlanLetsGoOfStreamsThatAreGone) {
  const QuantizePlan plan = new_plan();
  const auto after_streams = [&](int count) {
    for (int i = 0; i < count; ++i) (void)counters(plan, context().create_stream());
    return settled_bytes();
  };
  const int64_t bytes = after_streams(10);
  EXPECT_EQ(after_streams(30), bytes);
}

TEST_P(Workspaces, APlanCanBeMadeDuringACapture) {
  const Graph graph = stream().capture([&] { EXPECT_NE(counters(new_plan(), stream()), nullptr); });
  graph.launch(stream());
  stream().synchronize();
}

using WorkspaceThreads = Workspaces;
INSTANTIATE_TEST_SUITE_P(, WorkspaceThreads, testing::Values(Target::kFake), target_name);

TEST_P(WorkspaceThreads, ShareOnePlanOnOldAndNewStreams) {
  const QuantizePlan plan = new_plan();
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 10; ++i)
        EXPECT_NE(counters(plan, stream()), counters(plan, context().create_stream()));
    });
  }
}

}  // namespace
}  // namespace sluice::test
