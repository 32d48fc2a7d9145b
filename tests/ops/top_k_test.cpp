#include <cmath>
#include <numeric>

#include "ops/latent_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::top_k_test {
namespace {

using namespace test;
using testing::ElementsAre;
using testing::IsEmpty;

class TopK : public OnEveryContext {
 protected:
  [[nodiscard]] std::vector<int> top(int64_t k, const Values& row) const {
    const int64_t width = std::ssize(row);
    TopKOperands operands{
        .scores = generate(DType::F32, {1, width}, [&](int64_t i) { return row[i]; }),
        .output = host_tensor(DType::I32, {1, k})};
    EXPECT_THAT(run_plan<TopKPlan>(stream(), {k, 1, std::max<int64_t>(width, 1)}, operands),
                IsEmpty());
    return {ints_in(operands.output).begin(), ints_in(operands.output).end()};
  }
};
SLUICE_ON_EVERY_CONTEXT(TopK);

TEST_P(TopK, TheBestComeInTheirOwnOrderAndThenPadding) {
  EXPECT_THAT(top(3, {1, 9, -4, 7, 8}), ElementsAre(1, 3, 4));
  EXPECT_THAT(top(3, {-INFINITY, 2}), ElementsAre(0, 1, -1));
  EXPECT_THAT(top(2, {}), ElementsAre(-1, -1));
}

TEST_P(TopK, TiesGoToTheEarliestAndNanIsLargest) {
  EXPECT_THAT(top(3, {5, 1, 5, 6, 5}), ElementsAre(0, 2, 3));
  EXPECT_THAT(top(1, {-1, -0.0, 0.0}), ElementsAre(1));
  EXPECT_THAT(top(2, {INFINITY, -NAN, NAN, NAN}), ElementsAre(1, 2));
  EXPECT_THAT(top(2, {-INFINITY, -INFINITY, -INFINITY}), ElementsAre(0, 1));
  EXPECT_THAT(top(2, {0, 0x1p-149, -0x1p-149, 0x1p-148}), ElementsAre(1, 3));
}

TEST_P(TopK, AMillionScoresThatDifferInTheirLastBitsOrNotAtAll) {
  std::vector<int> expected(2048);
  std::iota(expected.begin(), expected.end(), 0);
  Values row(1 << 20, 1);
  EXPECT_EQ(top(2048, row), expected);
  for (int i = 0; i < 2047; ++i)
    row[expected[i + 1] = (1 << 20) - 1 - 500 * (2046 - i)] = 1 + 0x1p-23;
  EXPECT_EQ(top(2048, row), expected);
}

TEST_P(TopK, BadLengthsSequencesAndPagesAreFaults) {
  const auto run = [&](int64_t length, int64_t sequence, const std::vector<Fault>& faults) {
    TopKOperands operands{.scores = generate(DType::F32, {1, 5}, [](int64_t i) { return i; }),
                          .lengths = integers({length}),
                          .page_table = integers({7, 3, -1, 1 << 30}).reshape({2, 2}),
                          .sequences = integers({sequence}),
                          .output = host_tensor(DType::I32, {1, 2})};
    EXPECT_EQ(run_plan<TopKPlan>(stream(), {2, 1, 5, 2}, operands), faults);
    return std::vector(ints_in(operands.output).begin(), ints_in(operands.output).end());
  };
  EXPECT_THAT(run(3, 0, {}), ElementsAre(15, 6));
  EXPECT_THAT(run(3, 1, {Fault::PageId}), ElementsAre(-1, -1));
  for (const auto& [length, sequence] : {std::pair{5, 0}, {-1, 0}, {3, 2}, {3, -1}})
    EXPECT_THAT(run(length, sequence, {Fault::SequenceLength}), ElementsAre(-1, -1));
}

TEST(TopKChecks, LimitsAreRefused) {
  const Stream host = Context::host().create_stream();
  EXPECT_THAT([&] { TopKPlan(host, {4097, 1, 1}); }, refuses("k: expected"));
  EXPECT_THAT([&] { TopKPlan(host, {1, 1, (1 << 24) + 1}); }, refuses("max_length: expected"));
  const TopKOperands operands{.scores = filled(DType::F32, {2, 4}, 0),
                              .page_table = integers({0}).reshape({1, 1}),
                              .output = host_tensor(DType::I32, {2, 1})};
  EXPECT_THAT(
      [&] {
        TopKPlan(host, {1, 2, 4, 4}).execute(host, operands);
      },
      refuses("page_table: expected a row for each of the 2 rows"));
}

}  // namespace
}  // namespace sluice::top_k_test
