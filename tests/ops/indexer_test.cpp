// IndexerWritePlan and IndexerScoresPlan. tests/differential has their random cases.

#include <cmath>

#include "ops/latent_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::indexer_test {
namespace {

using namespace test;
using enum DType;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::IsNan;

class Indexer : public AttentionTest {
 protected:
  /// Two heads, of 1 and of -1, with weights 3 and 5. Slot i has keys of 1 - 2 (i % 2), and a scale
  /// of i + 1. So a score is 16 (i + 1) times 3 or 5.
  static IndexerScoresOperands two_sequences() {
    return {
        .query = generate(E4M3, {4, 2, 16}, [](int64_t i) { return i / 16 % 2 == 0 ? 1 : -1; }),
        .weights = generate(F32, {4, 2}, [](int64_t i) { return 3 + 2 * (i % 2); }),
        .key_cache = generate(E4M3, {3, 2, 16}, [](int64_t i) { return i / 16 % 2 == 0 ? 1 : -1; }),
        .key_scales = generate(F32, {3, 2}, [](int64_t i) { return i + 1; }),
        .page_table = integers({2, 0, 1, -1}).reshape({2, 2}),
        .key_lengths = integers({3, 1}),
        .query_starts = integers({0, 2, 3}),
        .scores = filled(F32, {4, 3}, -1),
        .lengths = integers({9, 9, 9, 9}),
        .sequences = integers({9, 9, 9, 9})};
  }
  std::vector<Fault> score(IndexerScoresOperands& operands) const {
    return run_plan<IndexerScoresPlan>(
        stream(), {2, 16, 2, GetParam() == AttentionPath::GpuPortable}, operands);
  }
};
SLUICE_ON_EVERY_ATTENTION_PATH(Indexer);

TEST_P(Indexer, EachTokenScoresTheKeysUpToItsOwn) {
  IndexerScoresOperands operands = two_sequences();
  EXPECT_THAT(score(operands), IsEmpty());
  EXPECT_THAT(values_of(operands.scores),
              ElementsAre(240, 480, -1, 240, 480, 48, 144, -1, -1, -1, -1, -1));
  EXPECT_THAT(ints_in(operands.lengths), ElementsAre(2, 3, 1, 0));
  EXPECT_THAT(ints_in(operands.sequences), ElementsAre(0, 0, 1, 0));
}

TEST_P(Indexer, AKeyOfNanScoresNan) {
  IndexerScoresOperands operands = two_sequences();
  static_cast<uint8_t*>(operands.key_cache.data)[5] = 0x7F;
  EXPECT_THAT(score(operands), IsEmpty());
  EXPECT_THAT(values_of(operands.scores.slice(0, 1, 2)), ElementsAre(240, 480, IsNan()));
}

TEST_P(Indexer, BadPagesAndLengthsAreFaults) {
  IndexerScoresOperands operands = two_sequences();
  operands.key_lengths = integers({4, 3});
  EXPECT_THAT(score(operands), ElementsAre(Fault::PageId, Fault::SequenceLength));
  EXPECT_THAT(ints_in(operands.lengths), ElementsAre(0, 0, 3, 0));
  EXPECT_THAT(values_of(operands.scores.slice(0, 0, 2)), Each(-1));
  EXPECT_THAT(values_of(operands.scores.slice(0, 2, 3)), ElementsAre(144, 320, 0));
}

TEST_P(Indexer, TheWriteNormalisesQuantisesAndFoldsTheScalesIntoTheWeights) {
  // A key of 1 and 3 in turn is normalised to -1 and 1, and then becomes 8 and 12.
  IndexerWriteOperands operands{
      .key = generate(BF16, {2, 16}, [](int64_t i) { return 1 + 2 * (i % 2); }),
      .query = filled(BF16, {2, 4, 16}, 3),
      .weights = filled(BF16, {2, 4}, 5),
      .key_cache = filled(E4M3, {1, 2, 16}, 0),
      .key_scales = filled(F32, {1, 2}, 0),
      .query_output = filled(E4M3, {2, 4, 16}, 0),
      .weights_output = filled(F32, {2, 4}, 0),
      .slots = integers({1, 2}),
      .norm = filled(F32, {16}, 2),
      .norm_bias = filled(BF16, {16}, 10)};
  EXPECT_THAT(run_plan<IndexerWritePlan>(stream(), {4, 16, 0}, operands),
              ElementsAre(Fault::PageId));
  EXPECT_THAT(values_of(operands.key_scales), ElementsAre(0, 0x1p-5));
  EXPECT_THAT(values_of(operands.key_cache.reshape({32}).slice(0, 15, 18)),
              ElementsAre(0, 256, 384));
  EXPECT_THAT(values_of(operands.query_output), Each(384));
  EXPECT_THAT(values_of(operands.weights_output), Each(5 * 0x1p-7 / 8));
}

}  // namespace
}  // namespace sluice::indexer_test
