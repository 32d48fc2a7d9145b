#include <cmath>
#include <numeric>
#include <set>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/statistics.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Tokens = std::vector<int>;

struct Rule {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
};

/// Takes host logits and a rule for each row. Row i has seed `first_seed` + i.
SampleOperands operands_on(const Stream& stream, const TensorView& logits,
                           const std::vector<Rule>& rules, uint64_t first_seed = 0) {
  const auto column = [&]<class T>(T Rule::*member) {
    std::vector<T> values(rules.size());
    std::ranges::transform(rules, values.begin(), member);
    return device_vector(stream, values);
  };
  std::vector<uint64_t> seeds(rules.size());
  std::iota(seeds.begin(), seeds.end(), first_seed);
  return {.logits = to_device(stream, logits),
          .seeds = device_vector(stream, seeds),
          .temperature = column(&Rule::temperature),
          .top_k = column(&Rule::top_k),
          .top_p = column(&Rule::top_p),
          .tokens = stream.allocate(DType::I32, {logits.shape[0]})};
}

Tokens draw(const Stream& stream, const SampleOperands& operands, bool polls = false) {
  SamplePlan(stream, {operands.logits.shape[1], operands.logits.dtype, polls})
      .execute(stream, operands);
  return fetch_vector<int>(stream, operands.tokens);
}

class Sample : public OnEveryContext {
 protected:
  [[nodiscard]] SampleOperands copies_of(const Values& row, Rule rule, int64_t count) const {
    const TensorView logits = generate(DType::F32, {count, std::ssize(row)},
                                       [&](int64_t i) { return row[i % row.size()]; });
    return operands_on(stream(), logits, std::vector(count, rule));
  }

  [[nodiscard]] std::set<int> reachable(const Values& row, Rule rule, bool polls = false) const {
    const Tokens tokens = draw(stream(), copies_of(row, rule, 300), polls);
    return {tokens.begin(), tokens.end()};
  }
};
SLUICE_ON_EVERY_CONTEXT(Sample);

TEST_P(Sample, GreedyTakesTheFirstLargestLogitWhereverItLies) {
  for (const int vocabulary : {1, 9, 50257, 131072}) {
    const Tokens places{0, vocabulary / 2, vocabulary - 1};
    const TensorView logits = generate(DType::BF16, {3, vocabulary}, [&](int64_t i) {
      const int64_t token = i % vocabulary;
      return token == places[i / vocabulary] || token == vocabulary - 1 ? -1.0 : -2.0 - i % 7;
    });
    EXPECT_EQ(draw(stream(), {.logits = to_device(stream(), logits),
                              .tokens = stream().allocate(DType::I32, {3})}),
              places);
  }
}

TEST_P(Sample, DrawsFollowTheSoftmaxOfWhatIsKept) {
  const Values weights{3, 8, 1, 0, 2, 4, 0.5, 1.5};
  Values logits;
  for (const double weight : weights) logits.push_back(std::log(weight) - 1);
  const std::pair<Rule, Values> cases[] = {
      {{}, weights},
      {{.temperature = 0.5}, {9, 64, 1, 0, 4, 16, 0.25, 2.25}},
      {{.top_k = 4}, {3, 8, 0, 0, 2, 4, 0, 0}},
      {{.top_p = 0.72}, {3, 8, 0, 0, 0, 4, 0, 0}},
      {{.top_k = 4, .top_p = 0.7}, {0, 8, 0, 0, 0, 4, 0, 0}},
      {{.temperature = 0.5, .top_p = 0.72}, {0, 64, 0, 0, 0, 16, 0, 0}},
      {{.temperature = INFINITY}, {1, 1, 1, 0, 1, 1, 1, 1}}};
  for (const auto& [rule, expected] : cases) {
    EXPECT_LT(misfit(draw(stream(), copies_of(logits, rule, 8000)), expected), 1)
        << testing::PrintToString(expected);
  }
}

TEST_P(Sample, AReplayedGraphDrawsAfreshAndASeedRepeatsItsDraws) {
  const SampleOperands operands = copies_of(Values(16, 0), {}, 1);
  const SamplePlan plan(stream(), {16, DType::F32});
  const Graph graph = stream().capture([&] { plan.execute(stream(), operands); });
  const auto replay = [&](int times) {
    Tokens pairs(times);
    for (int& pair : pairs) {
      for (const int place : {16, 1}) {
        graph.launch(stream());
        pair += place * fetch_vector<int>(stream(), operands.tokens)[0];
      }
    }
    return pairs;
  };
  const Tokens pairs = replay(2000);
  EXPECT_LT(misfit(pairs, Values(256, 1)), 1);
  stream().fill(operands.seeds, 0);
  EXPECT_EQ(replay(10), Tokens(pairs.begin(), pairs.begin() + 10));
}

TEST_P(Sample, TiesAtTheEdgeAreAllKept) {
  EXPECT_THAT(reachable({0.0, 1, -1, -0.0, -0.5}, {.top_k = 2}), ElementsAre(0, 1, 3));
  EXPECT_THAT(reachable({0, -1, 0, 0}, {.top_p = 0.01}), ElementsAre(0, 2, 3));
}

TEST_P(Sample, EveryParameterHasAMeaning) {
  const Values row{0, 0.5, 0.5, -0.5};
  for (const Rule rule : {Rule{0}, {-1}, {.top_k = 1}, {.top_p = 0}}) {
    EXPECT_THAT(reachable(row, rule), ElementsAre(1));
  }
  for (const Rule faulty : {Rule{NAN}, {.top_p = NAN}}) {
    EXPECT_THAT(reachable(row, faulty, true), ElementsAre(1));
  }
  EXPECT_THAT(reachable(row, {1e-44F}), ElementsAre(1, 2));
  for (const Rule rule : {Rule{.top_k = -1}, {.top_k = 4}, {.top_k = INT32_MAX}, {.top_p = 2}}) {
    EXPECT_THAT(reachable(row, rule), ElementsAre(0, 1, 2, 3));
  }
}

TEST_P(Sample, EveryLogitHasAMeaning) {
  for (const Rule rule : {Rule{}, {0.9, 4, 0.99}}) {
    EXPECT_THAT(reachable({NAN, -INFINITY, -3e38, NAN, -3e38}, rule), ElementsAre(2, 4));
    EXPECT_THAT(reachable({-3e38, 3e38, 0, 1, 2}, rule), ElementsAre(1));
    EXPECT_THAT(reachable({1, NAN, INFINITY, INFINITY, 0}, rule), ElementsAre(2));
    EXPECT_THAT(reachable({NAN, -INFINITY, NAN, NAN, NAN}, rule, true), ElementsAre(0));
  }
}

TEST_P(Sample, RefusesWhatBreaksItsContract) {
  const auto refused = [](const char* text) {
    return fails_with(ErrorCode::InvalidArgument, text);
  };
  EXPECT_THAT([&] { SamplePlan(stream(), {}); }, refused("vocabulary: expected 1 to 2^22, got 0"));
  EXPECT_THAT([&] { SamplePlan(stream(), {8, DType::I32}); }, refused("logits: expected bf16"));
  const SampleOperands good = copies_of({1, 2, 3}, {}, 2);
  const SamplePlan plan(stream(), {3, DType::F32});
  const auto with = [&](TensorView SampleOperands::*member, const TensorView& view) {
    SampleOperands operands = good;
    operands.*member = view;
    return [=, this] { plan.execute(stream(), operands); };
  };
  EXPECT_THAT(with(&SampleOperands::logits, good.logits.reshape({3, 2})),
              refused("logits: expected f32[rows, 3], got f32[3, 2]"));
  EXPECT_THAT(with(&SampleOperands::seeds, {}), refused("seeds: expected u64 or i64[2], got none"));
  EXPECT_THAT(with(&SampleOperands::top_p, good.top_k), refused("top_p: expected f32[2], got i32"));
  EXPECT_THAT(with(&SampleOperands::tokens, good.top_k), refused("overlaps top_k"));
  EXPECT_THAT(fetch_vector<uint64_t>(stream(), good.seeds), ElementsAre(0, 1));
}

using SampleOnGpu = OnGpu;

TEST_F(SampleOnGpu, DrawsWhatTheHostDrawsHoweverRowsAreBatched) {
  Random random(1);
  const Stream host = Context::host().create_stream();
  const std::tuple<DType, int64_t, int64_t> cases[] = {{DType::BF16, 262144, 8},
                                                       {DType::BF16, 50257, 24},
                                                       {DType::F16, 32000, 40},
                                                       {DType::F32, 151936, 10},
                                                       {DType::BF16, 1000, 400}};
  for (const auto& [dtype, vocabulary, rows] : cases) {
    std::vector<Rule> rules(rows);
    for (Rule& rule : rules) {
      rule = {random.pick({0.F, 0.2F, 0.2F, 0.7F, 1.F, 3.F}), random.pick({0, 0, 2, 50, 900}),
              random.pick({1.F, 0.9F, 0.3F, 0.001F})};
    }
    const TensorView logits = random.normal(dtype, {rows, vocabulary});
    const Tokens expected = draw(host, operands_on(host, logits, rules));
    EXPECT_EQ(draw(stream(), operands_on(stream(), logits, rules)), expected) << logits;
    for (int64_t row = 0; row < 8; ++row) {
      const TensorView alone = logits.slice(0, row, row + 1);
      EXPECT_THAT(draw(stream(), operands_on(stream(), alone, {rules[row]}, row)),
                  Each(expected[row]));
    }
  }
}

}  // namespace
}  // namespace sluice::test
