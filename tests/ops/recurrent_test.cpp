#include <cmath>
#include <numeric>

#include "ops/recurrent/schedule.hpp"
#include "ops/recurrent_fixture.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::recurrent_test {
namespace {

using namespace test;
using enum DType;
using enum Recurrence;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr auto kRules = std::to_array({GatedDelta, Kda, Mamba2});

RecurrentSpec small(Recurrence rule) { return {rule, 4, 2, 16, 8, 0, 1, 4}; }

/// Qwen3.5, Kimi Linear, Nemotron, Granite and OLMo, with fewer heads.
std::vector<RecurrentSpec> real_specs() {
  return {{GatedDelta, 4, 2, 128, 128, 0, 1, 4, GatedNorm::ThenSilu},
          {Kda, 2, 2, 128, 128, 0, 1, 4, GatedNorm::ThenSigmoid},
          {Mamba2, 32, 2, 128, 64, 0, 1, 4, GatedNorm::AfterSilu},
          {Mamba2, 44, 1, 256, 64, 0, 1, 4, GatedNorm::AfterSilu},
          {GatedDelta, 2, 2, 96, 192, 0, 1, 4, GatedNorm::ThenSilu}};
}

class Recurrent : public OnEveryPath {
 protected:
  std::vector<Fault> run(RecurrentCase& given) const {
    given.spec.portable = GetParam().portable;
    return run_plan<RecurrentPlan>(stream(), given.spec, given.operands);
  }
  /// Returns the results.
  RecurrentCase expect_right(const RecurrentCase& given, const std::vector<Fault>& faults = {}) {
    SCOPED_TRACE(text_of(given.spec));
    RecurrentCase actual = given.copy();
    EXPECT_EQ(run(actual), faults);
    expect_within_bound(actual, given.expected());
    return actual;
  }
  [[nodiscard]] int64_t sized(int64_t on_host, int64_t on_gpu) const {
    return stream().device().is_host() ? on_host : on_gpu;
  }
};
SLUICE_ON_EVERY_PATH(Recurrent);

std::vector<uint8_t> slot_of(const RecurrentCase& given, int64_t slot) {
  std::vector<uint8_t> bytes = bytes_of(given.operands.state.slice(0, slot, slot + 1));
  std::ranges::copy(bytes_of(given.operands.conv_state.slice(0, slot, slot + 1)),
                    std::back_inserter(bytes));
  return bytes;
}

TEST_P(Recurrent, TheShapesOfRealModels) {
  for (const RecurrentSpec& spec : real_specs()) {
    const RecurrentCase given(spec, {1, sized(0, 200), 0, sized(1, 8), sized(0, 9)});
    RecurrentCase normalized = expect_right(given.without_norm()), actual = given.copy();
    EXPECT_THAT(run(actual), IsEmpty());
    normalized.spec = given.spec;
    normalized.operands.gate = given.operands.gate;
    normalized.operands.norm_weight = given.operands.norm_weight;
    apply_norm(normalized);
    SCOPED_TRACE(text_of(spec));
    expect_within_bound(actual, normalized);
  }
}

TEST_P(Recurrent, MoreBlocksThanSmsTakeTheirStatesRoundByRound) {
  for (const RecurrentSpec& spec : real_specs()) {
    const std::vector<int64_t> lengths(sized(1, 1 + 200 / spec.heads), 2);
    expect_right(RecurrentCase(spec, lengths).without_norm());
  }
}

TEST_P(Recurrent, AHeadStepsOnAClusterInASmallBatchAndOnABlockInALargeOne) {
  RecurrentSpec specs[] = {{GatedDelta, 4, 2, 128, 128, 0, 1, 4, GatedNorm::ThenSilu},
                           {Kda, 2, 2, 24, 200, 0, 1, 4, GatedNorm::ThenSigmoid},
                           {Mamba2, 2, 1, 136, 72, 0, 1, 4}};
  specs[1].state = BF16;
  for (const RecurrentSpec& spec : specs) {
    for (const int64_t batch : {int64_t{4}, sized(5, 40)}) {
      std::vector<int64_t> lengths{1, 8, 3, 2}, initial(batch), snapshots(14, -1);
      lengths.resize(batch);
      std::iota(initial.begin(), initial.end(), 0);
      initial[2] = -1, initial[3] = batch + 1, snapshots[4] = batch;
      RecurrentCase given(spec, lengths, 1);
      given.operands.initial_slots = integers(initial);
      given.operands.snapshot_slots = integers(snapshots);
      expect_right(given, {Fault::StateSlot});
    }
  }
}

TEST_P(Recurrent, AStateThatIsForgottenAtOnceGivesEachTokenItsOwnValue) {
  for (const Recurrence rule : kRules) {
    for (const auto& [tokens, log_decay] : {std::pair<int64_t, double>{8, std::log(6.5e-12)},
                                            {100, std::log(6.5e-12)},
                                            {8, -INFINITY},
                                            {100, -INFINITY}}) {
      RecurrentCase given({rule, 1, 1, 8, 8, 0, 1, 0, GatedNorm::Off, true}, {tokens});
      RecurrentOperands& o = given.operands;
      const int64_t value_part = rule == Mamba2 ? 0 : 2;
      o.input = generate(BF16, o.input.shape, [&](int64_t i) {
        return i / 8 % 3 == value_part ? i / 24 + 1 : i % 8 == 0;
      });
      o.decay = filled(F32, o.decay.shape, log_decay);
      o.beta = filled(F32, o.beta.shape, 1);
      o.skip = {};
      o.scale = 1;
      EXPECT_THAT(run(given), IsEmpty());
      EXPECT_EQ(values_of(given.operands.output),
                values_of(generate(BF16, {tokens, 8}, [](int64_t i) { return i / 8 + 1; })));
    }
  }
}

TEST_P(Recurrent, HoldsItsBoundOver100000TokensAtDecaysFromOneDownToZero) {
  constexpr std::array kLogDecays{0.0, -1e-6, -1e-3, -1.0, -1e30};
  const int64_t tokens = sized(300, 100'000);
  for (const Recurrence rule : kRules) {
    RecurrentCase given({rule, 6, 1, 16, 16, 0, 1, 0, GatedNorm::Off, true}, {tokens});
    const int64_t per_head = given.operands.decay.shape[1] / 6;
    Random random(2);
    // The last head mixes them all.
    given.operands.decay = generate(F32, given.operands.decay.shape, [&](int64_t i) {
      const int64_t head = i / per_head % 6;
      return kLogDecays[head < 5 ? head : random.between(0, 4)];
    });
    given.starts = {0, tokens - 100, tokens};  // The end is held to the bound on its own.
    expect_right(given);
  }
}

TEST_P(Recurrent, ASlowDecayDoesNotDriftOverManySteps) {
  const int64_t calls = sized(10, 12'500);
  const RecurrentCase given({Mamba2, 1, 1, 8, 8, 0, 1, 0, GatedNorm::Off, true}, {8});
  const auto constant = [&](const Dims& shape, double value, DType dtype = F32) {
    return to_device(stream(), filled(dtype, shape, value));
  };
  const RecurrentOperands operands{.input = constant({8, 24}, 1, BF16),
                                   .decay = constant({8, 1}, -1.1e-6),
                                   .beta = constant({8, 1}, 0),
                                   .state = to_device(stream(), given.operands.state),
                                   .output = constant({8, 8}, 0, BF16),
                                   .slots = device_vector<int>(stream(), {0})};
  const RecurrentPlan plan(stream(), given.spec);
  for (int64_t call = 0; call < calls; ++call) plan.execute(stream(), operands);
  const Values before = values_of(given.operands.state);
  const Values after = values_of(to_host(stream(), operands.state));
  for (size_t i = 0; i < after.size(); ++i)
    EXPECT_NEAR(after[i] / before[i], std::exp(-8.8e-6 * static_cast<double>(calls)), 0x1p-8);
}

// The worst case: a chunk's 64 updates cancel, but their roundings add up. Each is 0.17% of an
// update, which at a beta of 1.5 is 1.7 times the state: 2.3% in all.
TEST_P(Recurrent, OneKeyOverAndOverWithNoDecay) {
  for (const Recurrence rule : {GatedDelta, Kda}) {
    for (const double beta : {0.1, 1.0, 1.5}) {
      RecurrentCase given({rule, 1, 1, 64, 64, 0, 1, 0, GatedNorm::Off, true}, {sized(20, 300)});
      RecurrentOperands& o = given.operands;
      const Values input = values_of(o.input);
      o.input = generate(BF16, o.input.shape,
                         [&](int64_t i) { return input[i % 192 < 128 ? i % 64 : i]; });
      o.decay = filled(F32, o.decay.shape, 0);
      o.beta = filled(F32, o.beta.shape, beta);
      o.initial_slots = integers({-1});
      RecurrentCase actual = given.copy();
      EXPECT_THAT(run(actual), IsEmpty());
      expect_within_bound(actual, given.expected(), 0x1p-5);
    }
  }
}

TEST_P(Recurrent, AnyCutIntoCallsAgrees) {
  for (const Recurrence rule : kRules) {
    const RecurrentCase whole(small(rule), {150});
    RecurrentCase cut = whole.copy();
    int64_t begin = 0;
    for (const int64_t end : {2, 3, 70, 78, 87, 149, 150}) {
      RecurrentCase part = cut.part(begin, end);
      EXPECT_THAT(run(part), IsEmpty());
      std::memcpy(cut.operands.output.slice(0, begin, end).data, part.operands.output.data,
                  part.operands.output.size_bytes());
      cut.operands.state = part.operands.state;
      cut.operands.conv_state = part.operands.conv_state;
      begin = end;
    }
    expect_within_bound(cut, whole.expected());
  }
}

TEST_P(Recurrent, ASnapshotIsTheStateAfterItsToken) {
  for (const Recurrence rule : kRules) {
    for (const std::vector<int64_t>& ends :
         {std::vector<int64_t>{1, 2, 5}, {1, 2, 31, 64, 65, 128, 140}}) {
      const RecurrentCase given(small(rule), {ends.back()}, std::ssize(ends));
      RecurrentCase actual = given.copy(), expected = given.expected();
      std::vector<int64_t> slots(ends.back(), -1);
      for (int64_t slot = 1; slot <= std::ssize(ends); ++slot) {
        slots[ends[slot - 1] - 1] = slot;
        RecurrentCase prefix = expected.part(0, ends[slot - 1]);
        for (auto pool : {&RecurrentOperands::state, &RecurrentOperands::conv_state}) {
          const TensorView first = (given.operands.*pool).slice(0, 0, 1);
          std::memcpy((prefix.operands.*pool).slice(0, slot, slot + 1).data, first.data,
                      first.size_bytes());
        }
        prefix.operands.slots = integers({slot});
        prefix = prefix.expected();
        expected.operands.state = prefix.operands.state;
        expected.operands.conv_state = prefix.operands.conv_state;
      }
      actual.operands.snapshot_slots = integers(slots);
      EXPECT_THAT(run(actual), IsEmpty());
      expect_within_bound(actual, expected);
    }
  }
}

TEST_P(Recurrent, StartsFromZerosOrFromASlotThatItLeavesAsItIs) {
  for (const Recurrence rule : kRules) {
    RecurrentCase given(small(rule), {1, 70, 2, 20}, 2);
    for (const TensorView& pool : {given.operands.state, given.operands.conv_state}) {
      std::memset(pool.data, 0xFF, pool.slice(0, 0, 4).size_bytes());
      std::memset(pool.slice(0, 5, 6).data, 0, pool.slice(0, 5, 6).size_bytes());
    }
    RecurrentCase actual = given.copy();
    actual.operands.initial_slots = integers({-1, -1, 4, 4});
    given.operands.initial_slots = integers({5, 5, 4, 4});
    EXPECT_THAT(run(actual), IsEmpty());
    expect_within_bound(actual, given.expected());
    EXPECT_EQ(slot_of(actual, 4), slot_of(given, 4));
  }
}

TEST_P(Recurrent, ADraftsSnapshotMayReplaceTheStateThatItStartedFrom) {
  RecurrentCase given(small(GatedDelta), {3, 64}, 2);
  std::vector<int64_t> snapshots(67, -1);
  snapshots[0] = 2, snapshots[4] = 3;
  given.operands.snapshot_slots = integers(snapshots);
  given.operands.initial_slots = integers({2, 3});
  const RecurrentCase actual = expect_right(given);
  EXPECT_NE(slot_of(actual, 2), slot_of(given, 2));
  EXPECT_NE(slot_of(actual, 3), slot_of(given, 3));
}

TEST_P(Recurrent, ABadSlotOrStartSkipsItsSequenceAndNoOther) {
  for (const int64_t tokens : {2, 70}) {
    const RecurrentCase good(small(GatedDelta), {tokens, tokens, tokens, tokens}, 1);
    const RecurrentCase whole = expect_right(good);
    const auto expect = [&](TensorView RecurrentOperands::*operand,
                            const std::vector<int64_t>& values, const std::vector<Fault>& faults,
                            const std::vector<int64_t>& skipped) {
      SCOPED_TRACE(testing::PrintToString(values));
      RecurrentCase actual = good.copy();
      actual.operands.*operand = integers(values);
      EXPECT_EQ(run(actual), faults);
      for (int64_t slot = 0; slot < 5; ++slot) {
        const bool is_skipped = std::ranges::count(skipped, slot) > 0;
        EXPECT_EQ(slot_of(actual, slot), slot_of(is_skipped ? good : whole, slot)) << slot;
        if (!is_skipped || operand == &RecurrentOperands::query_starts) continue;
        EXPECT_THAT(values_of(actual.operands.output.slice(0, slot * tokens, (slot + 1) * tokens)),
                    testing::Each(0));
      }
    };
    using O = RecurrentOperands;
    expect(&O::slots, {0, -1, 2, -1}, {}, {1, 3});
    expect(&O::slots, {0, 5, -2, 3}, {Fault::StateSlot}, {1, 2});
    expect(&O::slots, {0, 1, 1, 3}, {Fault::SlotConflict}, {1, 2});
    expect(&O::initial_slots, {0, 1 << 30, 2, 3}, {Fault::StateSlot}, {1});
    expect(&O::initial_slots, {0, 1, 0, 3}, {Fault::SlotConflict}, {2});
    expect(&O::query_starts, {0, tokens, -5, 3 * tokens, 4 * tokens}, {Fault::SequenceLength},
           {1, 2});
    expect(&O::query_starts, {0, tokens, 2 * tokens, 3 * tokens, 4 * tokens + 1},
           {Fault::SequenceLength}, {3});
    expect(&O::query_starts, {0, tokens, 3 * tokens, 2 * tokens, 4 * tokens},
           {Fault::SequenceLength}, {1, 2, 3});
  }
}

TEST_P(Recurrent, ABadSnapshotIsNotWritten) {
  for (const int64_t tokens : {3, 70}) {
    RecurrentCase given(small(Kda), {tokens, tokens}, 1);
    for (const auto& [first, second, fault] : {std::tuple{3, -1, Fault::StateSlot},
                                               {1, -1, Fault::SlotConflict},
                                               {2, 2, Fault::SlotConflict}}) {
      std::vector<int64_t> snapshots(2 * tokens, -1);
      snapshots[1] = first, snapshots[tokens] = second;
      RecurrentCase actual = given.copy();
      actual.operands.snapshot_slots = integers(snapshots);
      EXPECT_THAT(run(actual), ElementsAre(fault));
      expect_within_bound(actual, given.expected());
      EXPECT_EQ(slot_of(actual, 2), slot_of(given, 2));
    }
  }
}

TEST_P(Recurrent, ABrokenPromiseOfShortSequencesIsAFault) {
  RecurrentCase given(small(Mamba2), {1, 9});
  given.operands.max_query_length = 8;
  const std::vector<uint8_t> before = slot_of(given, 1);
  EXPECT_THAT(run(given), ElementsAre(Fault::SequenceLength));
  EXPECT_EQ(slot_of(given, 1), before);
}

TEST_P(Recurrent, OneGraphServesAllLengths) {
  RecurrentSpec spec = small(GatedDelta);
  spec.portable = GetParam().portable;
  RecurrentCase given(spec, {50, 50, 50});
  RecurrentOperands on_device = given.operands;
  for (const OperandInfo& row : RecurrentPlan::operands()) {
    if (row.kind != OperandInfo::Kind::Tensor) continue;
    auto& view = row.in<TensorView>(&on_device);
    view = with_strides_on_device(stream(), view);
  }
  const RecurrentPlan plan(stream(), given.spec);
  const Graph graph = stream().capture([&] { plan.execute(stream(), on_device); });
  for (const std::vector<int64_t>& starts :
       {std::vector<int64_t>{0, 1, 2, 3}, {0, 0, 150, 150}, {0, 65, 73, 140}}) {
    given.starts = starts;
    given.operands.query_starts = integers(starts);
    const RecurrentCase expected = given.expected();
    stream().copy_blocking(on_device.query_starts, given.operands.query_starts);
    graph.launch(stream());
    for (auto part :
         {&RecurrentOperands::output, &RecurrentOperands::state, &RecurrentOperands::conv_state})
      given.operands.*part = to_host(stream(), on_device.*part);
    expect_within_bound(given, expected);
  }
}

TEST_P(Recurrent, TheConvolutionAloneWithLfmsGates) {
  const auto column = [](const Values& values) {
    return generate(BF16, {std::ssize(values), 8}, [&](int64_t i) { return values[i / 8]; });
  };
  CausalConvOperands operands{
      .input = column({1, 2, 3, 4}),
      .input_gate = column({2, 2, 2, 2}),
      .output_gate = column({1, -1, 1, 1}),
      .weight = generate(F32, {8, 3}, [](int64_t i) { return 1 << (2 - i % 3); }),
      .bias = filled(F32, {8}, 0.5),
      .state = column({5, 7, 9, 9}).reshape({2, 2, 8}),
      .output = column({9, 9, 9, 9}),
      .slots = integers({0, 1, 2}),
      .initial_slots = integers({0, -1, 2}),
      .query_starts = integers({0, 2, 3, 4})};
  EXPECT_THAT(run_plan<CausalConvPlan>(stream(), {8, 3}, operands), ElementsAre(Fault::StateSlot));
  EXPECT_EQ(values_of(operands.output), values_of(column({36.5, -36.5, 6.5, 0})));
  EXPECT_EQ(values_of(operands.state), values_of(column({2, 4, 0, 6})));
}

TEST(RecurrentLimits, AreRefusedByName) {
  const Stream host = Context::host().create_stream();
  const auto expect_refused = [&](const RecurrentSpec& spec, const char* message) {
    EXPECT_THAT([&] { RecurrentPlan(host, spec); }, refuses(message));
  };
  expect_refused({GatedDelta, 3, 2, 8, 8, 1}, "heads: expected a multiple of the 2 key_heads");
  expect_refused({Kda, 1, 1, 256, 8, 1}, "key_dim: expected a multiple of 8 up to 128, got 256");
  expect_refused({Mamba2, 1, 1, 256, 256, 1}, "value_dim: expected a multiple of 8 up to 128");
  expect_refused({Mamba2, 1, 1, 8, 8, 1, 1, 9}, "conv_width: expected 0, or 2 to 8, got 9");
  expect_refused({Mamba2, 512, 1, 8, 64, 1, 1, 0, GatedNorm::AfterSilu}, "norm: expected at most");
  EXPECT_THAT(
      [&] {
        CausalConvPlan(host, {12, 4});
      },
      refuses("channels: expected a multiple of 8"));

  RecurrentCase given(small(Mamba2), {1, 2});
  given.operands.query_starts = {};
  EXPECT_THAT([&] { RecurrentPlan(host, given.spec).execute(host, given.operands); },
              refuses("input: expected a multiple of the 2 sequences"));
}

using RecurrentKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(RecurrentKernels);

TEST_P(RecurrentKernels, CompileWithNoWarning) {
  KernelList kernels(GetParam());
  for (RecurrentSpec spec : real_specs()) {
    spec.max_tokens = 64;
    if (spec.key_dim == 128 || GetParam().name == kHopper.name) recurrent::Schedule(spec, kernels);
  }
  kernels.add(recurrent::conv_kernel(F16, 7, false, false));
  expect_clean_builds(kernels.own, GetParam());
}

}  // namespace
}  // namespace sluice::recurrent_test
