// One plan on many streams, threads, branches and graphs.

#include <thread>

#include "plan/samples.hpp"
#include "runtime/support/foreign.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

class AnyStream : public OnTarget {
 protected:
  static constexpr int kLanes = 3;
  /// Enqueues the calls of one lane.
  using Work = std::function<void(const Stream&, int lane)>;

  /// Expects that lanes which `run` lets overlap give the results of running in turn.
  void expect_as_in_turn(const std::function<void(const std::vector<Stream>&, const Work&)>& run) {
    const int calls = is_host() ? 2 : 30;
    const std::vector streams{context().create_stream(), context().create_stream(), stream()};
    for (const Sample& sample : all_samples(stream(), GetParam())) {
      std::vector<Sample::Operands> own(kLanes + 1);
      for (auto& operands : own) operands = sample.with_own_outputs(stream());
      const Work work = [&](const Stream& on, int lane) {
        for (int call = 0; call < calls; ++call) sample.execute(on, own[lane]);
      };
      work(stream(), kLanes);
      context().synchronize();
      run(streams, work);
      context().synchronize();
      const auto expected = sample.outputs(stream(), own[kLanes]);
      for (int lane = 0; lane < kLanes; ++lane) {
        EXPECT_TRUE(sample.outputs(stream(), own[lane]) == expected)
            << sample.plan_name << " " << lane;
      }
    }
  }

  /// A graph for each lane, all launched at once.
  void expect_of_graphs(bool share) {
    expect_as_in_turn([&](const std::vector<Stream>& streams, const Work& work) {
      std::vector<Graph> graphs;
      graphs.reserve(kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        graphs.push_back(streams[0].capture([&] {
          if (share) streams[0].share_workspace(stream());
          work(streams[0], lane);
        }));
      }
      for (int lane = 0; lane < kLanes; ++lane) graphs[lane].launch(streams[lane]);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, AnyStream, testing::Values(Target::kHost, Target::kGpu), target_name);

TEST_P(AnyStream, ThreadsWithAStreamEachOrOneForAll) {
  for (const bool has_one_stream : {false, true}) {
    expect_as_in_turn([&](const std::vector<Stream>& streams, const Work& work) {
      std::vector<std::jthread> threads;
      threads.reserve(kLanes);
      for (int lane = 0; lane < kLanes; ++lane)
        threads.emplace_back(work, streams[has_one_stream ? 0 : lane], lane);
    });
  }
}

TEST_P(AnyStream, BranchesOfOneGraph) {
  expect_as_in_turn([&](const std::vector<Stream>& streams, const Work& work) {
    const Graph graph = streams[0].capture([&] {
      const Event fork = streams[0].record();
      for (int lane = 1; lane < kLanes; ++lane) streams[lane].wait(fork);
      for (int lane = 0; lane < kLanes; ++lane) work(streams[lane], lane);
      for (int lane = 1; lane < kLanes; ++lane) streams[0].wait(streams[lane].record());
    });
    graph.launch(streams[1]);
  });
}

TEST_P(AnyStream, GraphsAtOnce) { expect_of_graphs(false); }

TEST_P(AnyStream, GraphsThatShareAWorkspaceTakeTurns) { expect_of_graphs(true); }

TEST_P(AnyStream, APlanMayBeConstructedDuringACapture) {
  const SelectRowsOperands given{device_vector<int>(stream(), {7, 8}),
                                 device_vector<int>(stream(), {1}),
                                 device_vector<int>(stream(), {0})};
  const Graph graph =
      stream().capture([&] { SelectRowsPlan(stream(), {DType::I32}).execute(stream(), given); });
  graph.launch(stream());
  int picked = 0;
  stream().copy_blocking(host_view(std::span(&picked, 1)), given.output);
  EXPECT_EQ(picked, 8);
}

TEST_P(AnyStream, AFaultIsRaisedOnTheStreamThatMetIt) {
  const TensorView rows = device_vector<int>(stream(), {7, 8});
  const SelectRowsOperands bad{rows, device_vector<int>(stream(), {2}),
                               device_vector<int>(stream(), {0})};
  const Stream other = context().create_stream();
  const SelectRowsPlan plan(stream(), {DType::I32});
  plan.execute(other, bad);
  other.backend().synchronize();
  EXPECT_NO_THROW(stream().synchronize());
  EXPECT_THAT([&] { other.synchronize(); }, fails_with(ErrorCode::PlanFault, "SelectRowsPlan"));

  const SelectRowsPlan polled(stream(), {DType::I32, true});
  polled.execute(other, bad);
  other.synchronize();
  EXPECT_THAT(polled.status().take_blocking(), testing::ElementsAre(Fault::RowIndex));
}

}  // namespace
}  // namespace sluice::test
