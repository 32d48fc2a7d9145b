#include "ops/sample/kernels/options.cuh"
#include "ops/sampling_fixture.hpp"

namespace sluice::rejection_sample_test {
namespace {

using namespace test;
using testing::ElementsAre;
using testing::IsEmpty;

class RejectionSample : public SamplingTest {
 protected:
  /// Every sequence has the same logits.
  [[nodiscard]] RejectionSampleOperands call(int64_t sequences, int64_t vocabulary,
                                             const Values& logits, const Ints& drafts) const {
    const int64_t count = std::ssize(logits) / vocabulary - 1;
    return {.logits = floats({sequences, count + 1, vocabulary}, logits),
            .draft_tokens = ints({sequences, count}, drafts),
            .tokens = ints({sequences, count + 1}),
            .rejected = ints({sequences}),
            .path = ints({sequences, count}),
            .last_tokens = ints({sequences})};
  }
  std::vector<Fault> run(const RejectionSampleOperands& operands) {
    const Dims& shape = operands.logits.shape;
    const RejectionSamplePlan plan(stream(), {shape[2], shape[0], DType::F32, false, true});
    plan.execute(stream(), operands);
    return plan.status().take_blocking();
  }

  /// Rows whose largest logit is at those tokens.
  static Values peaks(int vocabulary, const Ints& tokens) {
    Values logits(vocabulary * tokens.size());
    for (size_t row = 0; row < tokens.size(); ++row) logits[row * vocabulary + tokens[row]] = 50;
    return logits;
  }

  enum class Drafting { Fixed, Independent, WithoutReplacement };
  void expect_the_targets_distribution(const Ints& parents, Drafting drafting);
};
SLUICE_ON_EVERY_CONTEXT(RejectionSample);

TEST_P(RejectionSample, AGreedyChainEndsAtItsFirstMistake) {
  auto o = call(4, 5, peaks(5, {1, 2, 3, 4}), {1, 2, 3, 1, 0, 3, 0, 2, 3, 1, 2, -1});
  o.logprobs = floats({4, 4});
  o.top_tokens = ints({4, 4, 1});
  o.top_logprobs = floats({4, 4, 1});
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_EQ(ints_of(o.tokens), (Ints{1, 2, 3, 4, 1, 2, -1, -1, 1, -1, -1, -1, 1, 2, 3, -1}));
  EXPECT_EQ(ints_of(o.top_tokens), ints_of(o.tokens));
  EXPECT_THAT(floats_of(o.logprobs), near(Values(16, 0)));
  EXPECT_THAT(ints_of(o.rejected), ElementsAre(0, 2, 3, 1));
  EXPECT_THAT(ints_of(o.last_tokens), ElementsAre(4, 2, 1, 3));
}

TEST_P(RejectionSample, AGreedyTreeFollowsTheBranchThatMatches) {
  auto o = call(1, 5, peaks(5, {2, 0, 4, 0, 0, 3}), {1, 2, 4, 1, 4});
  o.draft_parents = ints({1, 5}, {-1, -1, 0, 1, 1});
  o.draft_probabilities = floats({1, 5, 5}, {0.2});
  o.seeds = seeds(1);
  o.temperature = floats({1}, {0});
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_THAT(ints_of(o.tokens), ElementsAre(2, 4, 3, -1, -1, -1));
  EXPECT_THAT(ints_of(o.path), ElementsAre(1, 4, -1, -1, -1));
}

TEST_P(RejectionSample, ADrawOfZeroAcceptsNoImpossibleToken) {
  const uint64_t seed = -device::TokenNoise::next_seed(0) ^ device::kAcceptanceSalt;
  ASSERT_EQ(device::TokenNoise(seed ^ device::kAcceptanceSalt).bits(0), 0);
  for (const bool has_probabilities : {false, true}) {
    auto o = call(1, 2, logs_of({0, 1, 1, 1}), {0});
    o.seeds = seeds(1, seed);
    if (has_probabilities) o.draft_probabilities = floats({1, 1, 2}, {1, 0});
    EXPECT_THAT(run(o), IsEmpty());
    EXPECT_THAT(ints_of(o.tokens), ElementsAre(1, -1));
  }
}

TEST_P(RejectionSample, DraftsFromTheTargetItselfAreAllAccepted) {
  auto o = call(300, 3, logs_of({1, 2, 5, 1, 2, 5, 1, 2, 5}), {0, 1, 2});
  o.seeds = seeds(300);
  o.draft_probabilities = floats({300, 2, 3}, {0.125, 0.25, 0.625});
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_THAT(ints_of(o.rejected), testing::Each(0));
}

/// The first two tokens of a model of four, whose logits depend on the token before. A presence
/// penalty halves the weight of the first token, and then top-k drops the least.
void RejectionSample::expect_the_targets_distribution(const Ints& parents, Drafting drafting) {
  constexpr int kSequences = 5000, kTokens = 4;
  const Values model[] = {{8, 5, 3, 1}, {1, 9, 4, 3}, {6, 1, 7, 5}, {2, 2, 2, 2}, {5, 4, 3, 1}};
  const auto kept = [&](int before) {
    Values weights = model[before];
    if (before < kTokens) weights[before] /= 2;
    *std::ranges::min_element(weights) = 0;
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= total;
    return weights;
  };
  Values expected;
  for (int first = 0; first < kTokens; ++first) {
    for (const double second : kept(first)) expected.push_back(kept(kTokens)[first] * second);
  }

  const auto count = static_cast<int>(parents.size());
  std::mt19937 random(1);
  Values logits, probabilities;
  Ints drafts;
  for (int sequence = 0; sequence < kSequences; ++sequence) {
    std::ranges::copy(logs_of(model[kTokens]), std::back_inserter(logits));
    std::vector<Values> drafters(count + 1, Values{1, 2, 3, 4});
    for (int draft = 0; draft < count; ++draft) {
      Values& weights = drafters[parents[draft] + 1];
      std::discrete_distribution<int> drafter(weights.begin(), weights.end());
      const int token = drafting == Drafting::Fixed ? draft % kTokens : drafter(random);
      if (drafting == Drafting::WithoutReplacement) weights[token] = 0;
      drafts.push_back(token);
      std::ranges::copy(drafter.probabilities(), std::back_inserter(probabilities));
      std::ranges::copy(logs_of(model[token]), std::back_inserter(logits));
    }
  }
  auto o = call(kSequences, kTokens, Values((count + 1) * kTokens), drafts);
  o.logits = floats(o.logits.shape, logits);
  o.draft_parents = ints({kSequences, count}, parents);
  if (drafting != Drafting::Fixed) {
    o.draft_probabilities = floats({kSequences, count, kTokens}, probabilities);
  }
  o.seeds = seeds(kSequences);
  o.top_k = ints({kSequences}, {3});
  o.presence_penalty = floats({kSequences}, {std::log(2)});
  o.token_counts = ints({kSequences, kTokens}, {0});
  ASSERT_THAT(run(o), IsEmpty());

  // Where the call gave only one token, the second is drawn as the next step would.
  const Ints tokens = ints_of(o.tokens);
  Ints pairs;
  int accepted = 0;
  for (size_t at = 0; at < tokens.size(); at += count + 1) {
    const Values next = kept(tokens[at]);
    const bool has_second = tokens[at + 1] >= 0;
    accepted += static_cast<int>(has_second);
    pairs.push_back(kTokens * tokens[at] + (has_second ? tokens[at + 1]
                                                       : std::discrete_distribution<int>(
                                                             next.begin(), next.end())(random)));
  }
  EXPECT_GT(accepted, kSequences / 3);
  EXPECT_LT(misfit(pairs, expected), 1) << "drafting " << static_cast<int>(drafting);
}

TEST_P(RejectionSample, AChainHasTheTargetsDistribution) {
  for (const Drafting drafting : {Drafting::Fixed, Drafting::Independent}) {
    expect_the_targets_distribution({-1, 0}, drafting);
  }
}

TEST_P(RejectionSample, ATreeHasTheTargetsDistribution) {
  using enum Drafting;
  for (const Drafting drafting : {Fixed, Independent, WithoutReplacement}) {
    expect_the_targets_distribution({-1, -1, 0, -1, 0, 1, 1, 3}, drafting);
  }
}

TEST_P(RejectionSample, WithoutProbabilitiesItDrawsWhatSamplePlanDraws) {
  constexpr int64_t kSequences = 20;
  const Values logits = values_of(Random(1).normal(DType::F32, {4, 50}));
  SampleOperands one{.seeds = seeds(kSequences),
                     .top_p = floats({kSequences}, {0.5}),
                     .frequency_penalty = floats({kSequences}, {0.7}),
                     .token_counts = ints({kSequences, 50}, {0})};
  auto o = call(kSequences, 50, logits, {0});
  const SamplePlan sample(stream(),
                          {.vocabulary = 50, .logits = DType::F32, .max_rows = kSequences});
  Ints expected(kSequences * 4);
  for (int64_t step = 0; step < 4; ++step) {
    one.logits = floats({kSequences, 50}, Values(&logits[50 * step], &logits[50 * step] + 50));
    one.tokens = ints({kSequences});
    sample.execute(stream(), one);
    const Ints tokens = ints_of(one.tokens);
    for (int64_t i = 0; i < kSequences; ++i) expected[4 * i + step] = tokens[i];
  }
  o.draft_tokens = ints({kSequences, 4}, expected).slice(1, 0, 3);
  o.seeds = seeds(kSequences);
  o.top_p = one.top_p;
  o.frequency_penalty = one.frequency_penalty;
  o.token_counts = ints({kSequences, 50}, {0});
  EXPECT_THAT(run(o), IsEmpty());
  EXPECT_EQ(ints_of(o.tokens), expected);
  EXPECT_EQ(ints_of(o.token_counts), ints_of(one.token_counts));
  EXPECT_EQ(fetch_vector<uint64_t>(stream(), o.seeds), fetch_vector<uint64_t>(stream(), one.seeds));
}

TEST_P(RejectionSample, OneGraphAcceptsAndTakesBack) {
  const auto o = call(2, 4, peaks(4, {1, 2, 3}), {1, 2, 1, 0});
  const AdvanceOperands next{
      ints({3}, {0, 3, 6}), ints({2, 1}, {0, 1}), ints({2}, {3}), ints({6}), ints({6}), o.rejected};
  const RejectionSamplePlan reject(stream(), {4, 2, DType::F32});
  const AdvancePlan advance(stream(), {16});
  const Graph graph = stream().capture([&] {
    reject.execute(stream(), o);
    advance.execute(stream(), next);
  });
  graph.launch(stream());
  graph.launch(stream());
  EXPECT_THAT(ints_of(next.positions), ElementsAre(6, 7, 8, 4, 5, 6));
}

TEST_P(RejectionSample, BadDraftsAreSkippedAndReported) {
  const auto expect = [&](Fault fault, const Ints& tokens,
                          const std::function<void(RejectionSampleOperands&)>& spoil) {
    auto o = call(1, 3, peaks(3, {1, 2, 0}), {1, 2});
    o.seeds = seeds(1);
    spoil(o);
    EXPECT_THAT(run(o), ElementsAre(fault));
    EXPECT_EQ(ints_of(o.tokens), tokens) << name(fault);
  };
  for (const int bad : {3, -2, INT32_MAX}) {
    expect(Fault::RowIndex, {1, 2, -1}, [&](auto& o) { o.draft_tokens = ints({1, 2}, {1, bad}); });
  }
  for (const int bad : {1, -2, INT32_MAX}) {
    expect(Fault::RowIndex, {1, 2, -1}, [&](auto& o) {
      o.draft_parents = ints({1, 2}, {-1, bad});
    });
  }
  expect(Fault::NoDistribution, {1, 2, -1}, [&](auto& o) {
    o.draft_probabilities = floats({1, 2, 3}, {0, 1, 0});
  });
  expect(Fault::NoDistribution, {1, 0, -1}, [&](auto& o) {
    o.token_mask = ints({1, 3, 1}, {7, 0, 7});
  });
}

TEST_P(RejectionSample, RefusesWhatBreaksItsContract) {
  const auto refused = [](const char* text) {
    return fails_with(ErrorCode::InvalidArgument, text);
  };
  EXPECT_THAT([&] { RejectionSamplePlan(stream(), {8}); },
              refused("max_sequences: expected 1 to 65535, got 0"));
  auto o = call(1, 3, peaks(3, {1, 2, 0}), {1, 2});
  o.draft_tokens = ints({1, 3});
  EXPECT_THAT([&] { run(o); },
              refused("draft_tokens: expected i32, u32 or i64[1, 2], got i32[1, 3]"));
  EXPECT_THAT([&] { run(call(1, 1, Values(257), {0})); }, refused("expected at most 255 drafts"));
}

}  // namespace
}  // namespace sluice::rejection_sample_test
