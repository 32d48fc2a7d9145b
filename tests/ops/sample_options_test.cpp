// SamplePlan's operands beyond top-p, and LogprobsPlan.

#include "ops/sample/schedule.hpp"
#include "ops/sampling_fixture.hpp"
#include "support/cards.hpp"

namespace sluice::sample_options_test {
namespace {

using namespace test;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using Faults = std::vector<Fault>;

class SampleOptions : public SamplingTest {
 protected:
  [[nodiscard]] SampleOperands rows_of(const Values& row, int64_t rows = 1) const {
    return {.logits = floats({rows, std::ssize(row)}, row), .tokens = ints({rows})};
  }
  void add_logprobs(SampleOperands& operands, int64_t top) const {
    const int64_t rows = operands.logits.shape[0];
    operands.logprobs = floats({rows});
    operands.top_tokens = ints({rows, top});
    operands.top_logprobs = floats({rows, top});
  }
  Faults run(const SampleOperands& operands, bool processed = false) {
    const Dims& shape = operands.logits.shape;
    const SamplePlan plan(stream(), {shape[1], operands.logits.dtype, true, shape[0], processed});
    plan.execute(stream(), operands);
    return plan.status().take_blocking();
  }
};
SLUICE_ON_EVERY_CONTEXT(SampleOptions);

TEST_P(SampleOptions, TheBiasComesBeforeThePenalties) {
  SampleOperands o = rows_of({1, 1, -1, 3, 9, 2});
  o.token_mask = ints({1, 1}, {~(1 << 4)});
  o.bias_tokens = ints({1, 5}, {0, -1, 4, 0, 1});
  o.bias_values = floats({1, 5}, {3, 50, 50, 4, -2});
  o.token_counts = ints({1, 6}, {2, -1, 1, -1, 0, 0});
  o.repetition_penalty = floats({1}, {2});
  o.frequency_penalty = floats({1}, {0.25});
  o.presence_penalty = floats({1}, {1});
  add_logprobs(o, 6);
  EXPECT_THAT(run(o, true), IsEmpty());
  Values expected{(1 + 7) / 2.0 - 0.5 - 1, 2, 3 / 2.0, (1 - 2) * 2, -2 - 0.25 - 1, -INFINITY};
  double total = 0;
  for (double& value : expected) total += value = std::exp(value);
  EXPECT_THAT(ints_of(o.top_tokens), ElementsAre(0, 5, 3, 1, 2, -1));
  EXPECT_THAT(floats_of(o.top_logprobs), near(logs_of(expected, total)));
  EXPECT_THAT(ints_of(o.token_counts), ElementsAre(3, -1, 1, -1, 0, 0));
}

TEST_P(SampleOptions, EveryBiasOfATokenCounts) {
  SampleOperands o = rows_of({0, 0, 0});
  o.bias_tokens = ints({1, 1023}, {2, 0, 2});
  o.bias_values = floats({1, 1023}, {0x1p-9});
  add_logprobs(o, 3);
  EXPECT_THAT(run(o, true), IsEmpty());
  const Values weights{std::exp(682.0 / 512), std::exp(341.0 / 512), 1};
  EXPECT_THAT(floats_of(o.top_logprobs), near(logs_of(weights, weights[0] + weights[1] + 1)));
}

TEST_P(SampleOptions, MinPComesAfterTheTemperatureAndBeforeTopP) {
  // At this temperature the weights are 1, 36, 4, 16, 9 and 25.
  SampleOperands o = rows_of(logs_of({1, 6, 2, 4, 3, 5}), 4000);
  o.seeds = seeds(4000);
  o.temperature = floats({4000}, {0.5});
  o.min_p = floats({4000}, {0.2});
  o.probabilities = floats({4000, 6});
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_LT(misfit(ints_of(o.tokens), {0, 36, 0, 16, 9, 25}), 1);
  o.top_p = floats({4000}, {0.7});  // 61 is more than that of 86, but not of 91.
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_LT(misfit(ints_of(o.tokens), {0, 36, 0, 0, 0, 25}), 1);
  EXPECT_THAT(floats_of(o.probabilities.slice(0, 0, 1)), near({0, 36. / 61, 0, 0, 0, 25. / 61}));
}

TEST_P(SampleOptions, LogprobsAreRawUnlessTheSpecSaysProcessed) {
  SampleOperands o = rows_of(logs_of({1, 4, 2, 2, 0, 1}));
  o.seeds = seeds(1);
  o.temperature = floats({1}, {0.5});
  o.top_k = ints({1}, {2});
  o.token_mask = ints({1, 1}, {~2});
  add_logprobs(o, 3);
  run(o);
  EXPECT_THAT(ints_of(o.top_tokens), ElementsAre(1, 2, 3));
  EXPECT_THAT(floats_of(o.top_logprobs), near(logs_of({0.4, 0.2, 0.2})));
  EXPECT_THAT(floats_of(o.logprobs), near(logs_of({0.2})));
  run(o, true);
  EXPECT_THAT(ints_of(o.top_tokens), ElementsAre(2, 3, -1));
  EXPECT_THAT(floats_of(o.top_logprobs), near(logs_of({0.5, 0.5, 0})));
  EXPECT_THAT(floats_of(o.logprobs), near(logs_of({0.5})));
}

TEST_P(SampleOptions, AReplayedGraphCountsItsTokensInEachRowsSlot) {
  SampleOperands o = rows_of({3, 2.5, 0}, 3);
  o.token_counts = ints({3, 3}, {0, 0, 0, 7, 7, 7, -1, 0, 0});
  o.count_slots = ints({3}, {2, -1, 0});
  o.frequency_penalty = floats({3}, {1, 1, 0});
  const SamplePlan plan(stream(), {.vocabulary = 3, .logits = DType::F32, .max_rows = 3});
  const Graph graph = stream().capture([&] { plan.execute(stream(), o); });
  for (const int expected : {0, 1, 0, 1, 0, 1, 0, 2}) {
    graph.launch(stream());
    EXPECT_THAT(ints_of(o.tokens), ElementsAre(expected, 0, 0));
  }
  EXPECT_THAT(ints_of(o.token_counts), ElementsAre(8, 0, 0, 7, 7, 7, 4, 3, 1));
}

TEST_P(SampleOptions, AskingForLogprobsChangesNoDraw) {
  SampleOperands o{.logits = to_device(stream(), Random(1).normal(DType::BF16, {6, 20001})),
                   .seeds = seeds(6),
                   .top_k = ints({6}, {0, 40, 700}),
                   .top_p = floats({6}, {1, 0.6}),
                   .tokens = ints({6})};
  run(o);
  const Ints plain = ints_of(o.tokens);
  add_logprobs(o, 2);
  for (const bool processed : {false, true}) {
    o.seeds = seeds(6);
    run(o, processed);
    EXPECT_EQ(ints_of(o.tokens), plain) << "processed: " << processed;
  }
}

TEST_P(SampleOptions, ThousandsOfTiesRankByTheirIds) {
  SampleOperands o = rows_of(Values(20000, -3));
  stream().fill(o.logits.slice(1, 19999, 20000), -3 + std::log(2));
  o.seeds = seeds(1);
  o.top_k = ints({1}, {5});
  o.top_p = floats({1}, {0.5});
  add_logprobs(o, 3);
  for (const bool processed : {false, true}) {
    run(o, processed);
    EXPECT_THAT(ints_of(o.top_tokens), ElementsAre(19999, 0, 1));
    EXPECT_THAT(floats_of(o.top_logprobs), near(logs_of({2, 1, 1}, 20001)));
  }
}

TEST_P(SampleOptions, AMaskThatAllowsNothingIsAFault) {
  SampleOperands o = rows_of(Values(33, 1), 2);
  o.seeds = seeds(2);
  o.token_mask = ints({2, 2}, {0, ~1, 0, 1});  // Bits past the vocabulary allow nothing.
  o.token_counts = ints({2, 33}, {0});
  add_logprobs(o, 1);
  EXPECT_THAT(run(o, true), ElementsAre(Fault::NoDistribution));
  EXPECT_THAT(ints_of(o.tokens), ElementsAre(0, 32));
  EXPECT_THAT(ints_of(o.top_tokens), ElementsAre(-1, 32));
  EXPECT_THAT(floats_of(o.logprobs), near({-INFINITY, 0}));
  EXPECT_THAT(ints_of(o.token_counts.slice(0, 0, 1)), Each(0));
}

TEST_P(SampleOptions, BadValuesAreSkippedAndReported) {
  const auto expect = [&](Fault fault, const std::function<void(SampleOperands&)>& spoil) {
    SampleOperands o = rows_of({0, 50, 0}, 2);
    o.seeds = seeds(2);
    o.token_counts = ints({2, 3}, {1});
    o.bias_tokens = ints({2, 1}, {-1});
    o.bias_values = floats({2, 1}, {100});
    spoil(o);
    EXPECT_THAT(run(o), ElementsAre(fault));
    EXPECT_THAT(ints_of(o.tokens), Each(1)) << name(fault);
    if (o.count_slots.is_set()) {
      EXPECT_THAT(ints_of(o.token_counts), Each(1));
    }
  };
  for (const int bad : {3, -2, INT32_MAX}) {
    expect(Fault::RowIndex, [&](auto& o) { o.bias_tokens = ints({2, 1}, {bad}); });
    expect(Fault::StateSlot, [&](auto& o) { o.count_slots = ints({2}, {bad}); });
  }
  expect(Fault::SlotConflict, [&](auto& o) { o.count_slots = ints({2}, {1}); });
  expect(Fault::NoDistribution, [&](auto& o) { o.repetition_penalty = floats({2}, {0}); });
  expect(Fault::NoDistribution, [&](auto& o) { o.presence_penalty = floats({2}); });
  expect(Fault::NoDistribution, [&](auto& o) { o.min_p = floats({2}); });
  expect(Fault::NoDistribution, [&](auto& o) {
    o.bias_tokens = ints({2, 1}, {1});
    o.bias_values = floats({2, 1});
  });
}

TEST_P(SampleOptions, RefusesAnOptionThatLacksItsPartner) {
  const auto expect = [&](const char* text, TensorView SampleOperands::*member,
                          const TensorView& view, int64_t max_rows = 2) {
    SampleOperands o = rows_of({1, 2, 3}, 2);
    o.*member = view;
    const SamplePlan plan(stream(), {.vocabulary = 3, .logits = DType::F32, .max_rows = max_rows});
    EXPECT_THAT([&] { plan.execute(stream(), o); }, fails_with(ErrorCode::InvalidArgument, text));
  };
  using O = SampleOperands;
  expect("logprobs: expected none without max_rows", &O::logprobs, floats({2}), 0);
  expect("logits: expected at most 1 rows", &O::logprobs, floats({2}), 1);
  expect("seeds: expected u64 or i64[2], got none", &O::min_p, floats({2}));
  expect("token_counts: expected a tensor with presence_penalty", &O::presence_penalty,
         floats({2}));
  expect("token_counts: expected at least 2 slots", &O::token_counts, ints({1, 3}));
  expect("bias_values: expected a tensor with bias_tokens", &O::bias_tokens, ints({2, 1}));
  expect("top_logprobs: expected a tensor with top_tokens", &O::top_tokens, ints({2, 1}));
  expect("top_tokens: expected at most 20", &O::top_tokens, ints({2, 21}));
  expect("token_mask: expected i32 or u32[2, 1]", &O::token_mask, ints({2, 3}));
}

using Logprobs = SamplingTest;
SLUICE_ON_EVERY_CONTEXT(Logprobs);

TEST_P(Logprobs, ScoresGivenTokens) {
  const LogprobsPlan plan(stream(), {4, DType::F32, true});
  LogprobsOperands o{floats({4, 4}, {900, NAN, 901, 900}), ints({4}, {0, 1, 2, -1}), floats({4}),
                     ints({4, 4}), floats({4, 4})};
  plan.execute(stream(), o);
  const double e = std::exp(1);
  EXPECT_THAT(floats_of(o.logprobs), near(logs_of({1, 0, e, 2 + e}, 2 + e)));
  EXPECT_THAT(ints_of(o.top_tokens.slice(0, 3, 4)), ElementsAre(2, 0, 3, -1));
  EXPECT_THAT(floats_of(o.top_logprobs.slice(0, 3, 4)), near(logs_of({e, 1, 1, 0}, 2 + e)));
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());

  o.logits = floats({4, 4}, {INFINITY, 1, INFINITY, 0, NAN, NAN, NAN, -INFINITY});
  o.tokens = ints({4}, {2, 0, 4, -2});
  plan.execute(stream(), o);
  EXPECT_THAT(floats_of(o.logprobs), near(logs_of({0.5, 0, 0, 0})));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::RowIndex, Fault::NoDistribution));
}

using SamplingKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(SamplingKernels);

TEST_P(SamplingKernels, CompileCleanly) {
  const int capability = GetParam().compute_capability;
  const DType type = capability == 90 ? DType::BF16 : capability == 80 ? DType::F32 : DType::F16;
  expect_clean_builds({sampling::options_kernel(type), sampling::rejection_kernel(type),
                       sampling::logprobs_kernel(type)},
                      GetParam());
}

}  // namespace
}  // namespace sluice::sample_options_test
