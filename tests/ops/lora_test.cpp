#include <set>

#include "ops/lora/schedule.hpp"
#include "ops/lora_fixture.hpp"
#include "support/cards.hpp"
#include "support/contexts.hpp"
#include "support/expect_error.hpp"

namespace sluice::lora_test {
namespace {

using namespace test;
using enum DType;
using testing::Each;
using testing::ElementsAre;

class Lora : public OnEveryContext {
 protected:
  [[nodiscard]] bool is_host() const { return GetParam().is_host(); }

  void shrink(const LoraShrinkSpec& spec, const LoraBatch& batch) {
    const LoraShrinkPlan plan(stream(), spec);
    expect_shrunk(spec, batch, run_on_copies(stream(), plan, random_shrink(random, spec, batch)));
  }
  void expand(const LoraExpandSpec& spec, const LoraBatch& batch) {
    const LoraExpandPlan plan(stream(), spec);
    expect_expanded(spec, batch, run_on_copies(stream(), plan, random_expand(random, spec, batch)));
  }
  LoraBatch mixed(int64_t tokens, int64_t slots, int64_t longest, int64_t rank) {
    LoraBatch batch = LoraBatch::random(random, tokens, slots, longest);
    batch.vary_ranks(random, rank);
    return batch;
  }
  [[nodiscard]] TensorView all(const Dims& shape, double value, DType dtype = BF16) const {
    return to_device(stream(), filled(dtype, shape, value));
  }

  Random random{1};
};
SLUICE_ON_EVERY_CONTEXT(Lora);

TEST_P(Lora, EachTokenAndPartTakesItsOwnAdapterBeforeTheGate) {
  const auto by_index = [&](const Dims& shape, auto value) {
    return to_device(stream(), generate(BF16, shape, value));
  };
  const TensorView adapters = device_vector<int>(stream(), {1, -1, 0});
  const TensorView shrunk = all({3, 2, 8}, 0), output = all({3, 16}, 0);
  // A is 1 and 2 for the parts of slot 0, and 3 and 4 for those of slot 1.
  LoraShrinkPlan(stream(), {.k = 16, .rank = 8, .parts = 2})
      .execute(stream(), {.input = all({3, 16}, 1),
                          .a = by_index({2, 2, 8, 16}, [](int64_t i) { return 1 + i / 128; }),
                          .scales = device_vector<float>(stream(), {0.25F, 0.125F}),
                          .adapters = adapters,
                          .output = shrunk});
  LoraExpandPlan(stream(), {.widths = {16, 16}, .rank = 8, .gate = Gate{}})
      .execute(stream(), {.input = shrunk,
                          .b = all({2, 32, 8}, 0.125),
                          .adapters = adapters,
                          .base = all({3, 32}, 16),
                          .output = output});
  const auto row = [&](int64_t i) {
    return values_of(to_host(stream(), output.slice(0, i, i + 1)));
  };
  EXPECT_THAT(row(0), Each(22 * 24));
  EXPECT_THAT(row(1), Each(16 * 16));
  EXPECT_THAT(row(2), Each(20 * 24));
}

TEST_P(Lora, EveryShrinkScheduleIsWithinTheBound) {
  // One to four tiles of A in a prefill block, a last block that is not full, and every cluster.
  const LoraShrinkSpec specs[] = {{8, 8, 1},     {264, 16, 2},  {520, 16, 3},
                                  {1032, 24, 3}, {4104, 16, 1}, {136, 128, 2}};
  std::set<uint32_t> clusters;
  const std::function<void(const LaunchRecord&)> observer = [&](const LaunchRecord& launch) {
    clusters.insert(launch.config.cluster.x);
  };
  launch_observer = &observer;
  for (LoraShrinkSpec spec : specs) {
    if (is_host()) spec.k = std::min<int64_t>(spec.k, 24);
    for (int variant = 0; variant < (is_host() ? 1 : 4); ++variant) {
      spec.dtype = variant % 2 == 0 ? BF16 : F16;
      spec.portable = variant >= 2;
      EXPECT_NO_THROW({
        shrink(spec, {{0}, 1});
        shrink(spec, {std::vector(32, 1), 2});
        shrink(spec, mixed(45, 8, 1, spec.rank));
        if (is_host()) continue;
        // Blocks take several groups each.
        shrink(spec, mixed(256, 40, 1, spec.rank));
        shrink(spec, mixed(290, 40, 1, spec.rank));
        shrink(spec, mixed(333, 3, 70, spec.rank));
      });
    }
  }
  launch_observer = nullptr;
  if (!is_host() && context().properties().compute_capability == 90) {
    EXPECT_THAT(clusters, ElementsAre(1, 2, 4, 8));
  }
}

TEST_P(Lora, OnRequestATokenHasTheSameBitsInEveryBatch) {
  const LoraBatch batch = mixed(is_host() ? 8 : 700, 9, 5, 24);
  for (const bool portable : {false, true}) {
    const LoraShrinkPlan shrinks(
        stream(),
        {.k = 2056, .rank = 24, .parts = 2, .portable = portable, .batch_invariant = true});
    const LoraExpandPlan expands(stream(), {.widths = {272, 272}, .rank = 24, .gate = Gate{}});
    const LoraShrinkOperands first = random_shrink(random, shrinks.spec(), batch);
    const LoraExpandOperands second = random_expand(random, expands.spec(), batch);
    const auto run = [&](int64_t begin, int64_t end) {
      LoraShrinkOperands s = first;
      LoraExpandOperands e = second;
      for (TensorView* rows : {&s.input, &s.adapters, &s.output, &e.adapters, &e.base, &e.output})
        *rows = rows->slice(0, begin, end);
      e.input = run_on_copies(stream(), shrinks, s).output;
      return std::pair{e.input, run_on_copies(stream(), expands, e).output};
    };
    const int64_t tokens = std::ssize(batch.adapters);
    const auto [shrunk, output] = run(0, tokens);
    LoraShrinkOperands whole = first;
    whole.output = shrunk;
    expect_shrunk(shrinks.spec(), batch, whole);
    for (const int64_t count : {1, 7, 33, 256, 257}) {
      if (count > tokens) continue;
      const auto [own_shrunk, own_output] = run(tokens - count, tokens);
      EXPECT_EQ(bytes_of(own_shrunk), bytes_of(shrunk.slice(0, tokens - count, tokens))) << count;
      EXPECT_EQ(bytes_of(own_output), bytes_of(output.slice(0, tokens - count, tokens))) << count;
    }
  }
}

TEST_P(Lora, EveryExpandScheduleIsWithinTheBound) {
  std::vector<RowGate> gates = all_row_gates();
  gates.push_back({});
  for (const RowGate& gate : gates) {
    for (const DType dtype : {BF16, F16}) {
      LoraExpandSpec spec{{}, dtype == BF16 ? 16 : 40, gate.gate, gate.interleaved, dtype};
      if (gate.gating() == Gating::Halves) {
        spec.widths = dtype == BF16 ? std::vector<int64_t>{272, 272} : std::vector<int64_t>{144};
      } else {
        spec.widths = {272, 8 * gate.inputs(), 80};
      }
      expand(spec, mixed(is_host() ? 5 : 45, 8, 1, spec.rank));
      if (is_host()) continue;
      expand(spec, {std::vector(27, 1), 2});
      expand(spec, mixed(290, 3, 50, spec.rank));
    }
  }
}

TEST_P(Lora, AnExpandBlockTakesManyGroupsOfTheLargestRank) {
  if (is_host()) return expand({{8}, 128}, mixed(40, 40, 1, 128));
  expand({{2048}, 128}, mixed(256, 40, 1, 128));
  expand({{2048, 2048}, 8, Gate{}}, mixed(700, 40, 1, 8));
}

TEST_P(Lora, ExpandsInPlace) {
  for (const auto& gate : {std::optional<Gate>{}, std::optional(Gate{GateFunction::ReLU2})}) {
    for (const int64_t tokens : {40, 270}) {
      const LoraExpandSpec spec{{72, 8}, 16, gate};
      const LoraBatch batch = mixed(tokens, 3, 4, spec.rank);
      LoraExpandOperands host = random_expand(random, spec, batch);
      LoraExpandOperands operands = tensors_on<LoraExpandPlan>(stream(), host);
      operands.output = operands.base;
      LoraExpandPlan(stream(), spec).execute(stream(), operands);
      host.output = to_host(stream(), operands.output);
      expect_expanded(spec, batch, host);
    }
  }
}

TEST_P(Lora, ABadIdOrRankIsAFaultAndCountsAsNoAdapter) {
  const LoraShrinkSpec down{.k = 256, .rank = 16, .poll_faults = true};
  const LoraExpandSpec up{.widths = {24}, .rank = 16, .poll_faults = true};
  const LoraShrinkPlan shrinker(stream(), down);
  const LoraExpandPlan expander(stream(), up);
  const auto expect_faults = [&](const LoraBatch& batch, size_t count, int64_t high_bits = 0) {
    LoraShrinkOperands first = random_shrink(random, down, batch);
    LoraExpandOperands second = random_expand(random, up, batch);
    if (high_bits != 0) {
      std::vector<int64_t> ids(batch.adapters.begin(), batch.adapters.end());
      ids.back() = high_bits;
      first.adapters = second.adapters = device_vector(Context::host().create_stream(), ids);
    }
    expect_shrunk(down, batch, run_on_copies(stream(), shrinker, first));
    expect_expanded(up, batch, run_on_copies(stream(), expander, second));
    for (const Status& status : {shrinker.status(), expander.status()})
      EXPECT_EQ(status.take_blocking(), std::vector(count, Fault::MatrixIndex))
          << describe_case(batch);
  };
  for (const int64_t tokens : {3, 260}) {
    LoraBatch batch{std::vector(tokens, 0), 2, {8, 4}};  // No token has the slot with a bad rank.
    batch.adapters.back() = -1;
    expect_faults(batch, 0);
    expect_faults(batch, 1, int64_t{1} << 32);
    for (const int id : {2, -2, INT32_MIN}) {
      batch.adapters.back() = id;
      expect_faults(batch, 1);
    }
    batch.adapters.back() = 1;
    for (const int rank : {4, 24, -8}) {
      batch.ranks[1] = rank;
      expect_faults(batch, 1);
    }
  }
}

TEST_P(Lora, AGraphSeesNewIdsAndAReplacedAdapter) {
  const LoraShrinkSpec spec{.k = is_host() ? 16 : 1024, .rank = 32, .parts = 2};
  const LoraShrinkPlan plan(stream(), spec);
  const auto operands =
      tensors_on<LoraShrinkPlan>(stream(), random_shrink(random, spec, mixed(20, 4, 1, spec.rank)));
  const Graph graph = stream().capture([&] { plan.execute(stream(), operands); });
  for (int replay = 0; replay < 3; ++replay) {
    const LoraBatch batch = mixed(20, 4, 1, spec.rank);
    LoraShrinkOperands host = random_shrink(random, spec, batch);
    for (const OperandInfo& row : LoraShrinkPlan::operands()) {
      if (const auto& view = row.in<TensorView>(&host); view.is_set())
        stream().copy_blocking(row.in<TensorView>(&operands), view);
    }
    graph.launch(stream());
    host.output = to_host(stream(), operands.output);
    expect_shrunk(spec, batch, host);
  }
}

// The kernel that writes the ids waits behind a long one, so a guess before the PDL wait is stale.
TEST_P(Lora, IdsThatTheKernelBeforeWritesAreSeen) {
  const LoraShrinkSpec down{.k = is_host() ? 16 : 1024, .rank = 16};
  const LoraExpandSpec up{.widths = {128}, .rank = 16};
  const LoraShrinkPlan shrinker(stream(), down);
  const LoraExpandPlan expander(stream(), up);
  const SelectRowsPlan select(stream(), {.dtype = I32});
  const int64_t k = is_host() ? 8 : 1 << 20;
  const LoraShrinkPlan slow(stream(), {.k = k, .rank = 8, .portable = true});
  const LoraShrinkOperands delay{all({1, k}, 1),
                                 all({1, 1, 8, k}, 1),
                                 all({1}, 1, F32),
                                 device_vector<int>(stream(), {0}),
                                 {},
                                 all({1, 1, 8}, 0)};
  const LoraBatch batch = mixed(32, 8, 1, 16);
  std::vector<int> order(32);
  std::iota(order.begin(), order.end(), 0);
  const TensorView ids = device_vector(stream(), batch.adapters);
  const TensorView picks = device_vector(stream(), order);
  const auto run = [&]<class Plan>(const Plan& plan, typename Plan::Operands host, int stale) {
    const auto operands = tensors_on<Plan>(stream(), host);
    stream().fill(operands.adapters, stale);
    stream()
        .capture([&] {
          slow.execute(stream(), delay);
          select.execute(stream(), {ids, picks, operands.adapters});
          plan.execute(stream(), operands);
        })
        .launch(stream());
    host.output = to_host(stream(), operands.output);
    return host;
  };
  for (const int stale : {-1, 0, 1000}) {
    expect_shrunk(down, batch, run(shrinker, random_shrink(random, down, batch), stale));
    expect_expanded(up, batch, run(expander, random_expand(random, up, batch), stale));
  }
  EXPECT_NO_THROW(stream().synchronize());
}

TEST_P(Lora, BadSpecsAreRefused) {
  const auto shrinking = [&](LoraShrinkSpec spec) {
    return [=, this] { LoraShrinkPlan(stream(), spec); };
  };
  const auto expanding = [&](const LoraExpandSpec& spec) {
    return [=, this] { LoraExpandPlan(stream(), spec); };
  };
  EXPECT_THAT(shrinking({0, 8}), refuses("k: expected 1 to"));
  EXPECT_THAT(shrinking({12, 8}), refuses("k: expected a multiple of 8"));
  for (const int64_t rank : {0, 4, 12, 136})
    EXPECT_THAT(shrinking({8, rank}), refuses("rank: expected a multiple of 8 up to 128"));
  EXPECT_THAT(shrinking({8, 8, 9}), refuses("parts: expected 1 to 8"));
  EXPECT_THAT(shrinking({8, 8, 1, F32}), refuses("dtype: expected bf16 or f16"));
  EXPECT_THAT(expanding({{}, 8}), refuses("widths: expected 1 to 8 parts"));
  EXPECT_THAT(expanding({{12}, 8}), refuses("widths: expected multiples of 8"));
  EXPECT_THAT(expanding({{24}, 8, Gate{}}), refuses("widths: expected multiples of 16"));
  EXPECT_THAT(expanding({{16, 32}, 8, Gate{}}), refuses("two of one width"));
  EXPECT_THAT(expanding({{16}, 8, {}, true}), refuses("interleaved: expected a gate function"));

  const TensorView base = all({1, 16}, 1);
  EXPECT_THAT(
      [&] {
        LoraExpandPlan(stream(), {{16}, 8, Gate{}})
            .execute(stream(), {all({1, 1, 8}, 1),
                                all({1, 16, 8}, 1),
                                device_vector<int>(stream(), {0}),
                                {},
                                base,
                                base.slice(1, 0, 8)});
      },
      refuses("output: expected memory of its own"));
}

using Gates = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(Gates);

TEST_P(Gates, EveryFunctionIsWithinTheBound) {
  Random random(2);
  for (const RowGate& gate : all_row_gates()) {
    for (const DType dtype : {BF16, F16, F32}) {
      for (const int64_t width : {72, 37}) {
        const GateSpec spec{width, *gate.gate, gate.interleaved, dtype};
        const GateOperands host{normal_rows(random, dtype, 3, gate.inputs() * width),
                                filled(dtype, {3, width}, NAN)};
        expect_gated(spec, run_on_copies(stream(), GatePlan(stream(), spec), host));
      }
    }
  }
}

TEST_P(Gates, KeepANaNAndClampAsTheEpilogueDoes) {
  const Values row{NAN, 100, -200, 1, 100, 1};
  const GatePlan plan(stream(), {3, {GateFunction::ClampedSwiGLU, 16}, false, F32});
  const GateOperands host{generate(F32, {1, 6}, [&](int64_t i) { return row[i]; }),
                          filled(F32, {1, 3}, 5)};
  EXPECT_THAT(values_of(run_on_copies(stream(), plan, host).output),
              ElementsAre(testing::IsNan(), 16 * 17, 0));
}

TEST_P(Gates, BadSpecsAreRefused) {
  const auto making = [&](GateSpec spec) { return [=, this] { GatePlan(stream(), spec); }; };
  EXPECT_THAT(making({0}), refuses("width: expected 1 to"));
  EXPECT_THAT(making({8, {GateFunction::ReLU2}, true}), refuses("interleaved: expected"));
  EXPECT_THAT(making({8, {GateFunction::ClampedSwiGLU, 0}}), refuses("expected a limit above 0"));
  EXPECT_THAT(making({8, {}, false, E4M3}), refuses("dtype: expected bf16, f16 or f32"));
}

using LoraKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(LoraKernels);

TEST_P(LoraKernels, CompileWithNoWarning) {
  KernelList kernels(GetParam());
  for (const LoraShrinkSpec& spec :
       {LoraShrinkSpec{14336, 16}, {4096, 16, 2, F16}, {4096, 16, 3}, {4096, 128}}) {
    (void)lora::ShrinkSchedule(spec, kernels);
  }
  using enum GateFunction;
  const RowGate gates[] = {{}, {Gate{SwiGLU}}, {Gate{GeGLU}}, {Gate{ClampedSwiGLU}, true}};
  for (const RowGate& gate : gates) {
    (void)lora::ExpandSchedule(
        {{64}, 16, gate.gate, gate.interleaved, gate.interleaved ? F16 : BF16}, kernels);
    if (gate.gate) kernels.add(gate.kernel(gate.interleaved ? F32 : BF16));
  }
  kernels.add(RowGate{Gate{ReLU2}}.kernel(F16));
  expect_clean_builds(kernels.own, GetParam());
}

}  // namespace
}  // namespace sluice::lora_test
