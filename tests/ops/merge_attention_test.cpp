#include <cmath>

#include "ops/attention_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::merge_attention_test {
namespace {

using namespace test;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

/// The LSE of one head, and the number in all its columns.
struct Part {
  double lse;
  double value;
};

class MergeAttention : public OnEveryContext {
 protected:
  [[nodiscard]] TensorView all(DType dtype, const Dims& shape, double value) const {
    return to_device(stream(), filled(dtype, shape, value));
  }
  [[nodiscard]] Values read(const TensorView& view) const {
    return values_of(to_host(stream(), view));
  }

  /// In place, in the first.
  [[nodiscard]] Part merged(Part first, Part second) const {
    const auto output = [&](Part part) { return all(DType::BF16, {1, 1, 8}, part.value); };
    const auto lse = [&](Part part) { return all(DType::F32, {1, 1}, part.lse); };
    const TensorView sum = output(first), total = lse(first);
    MergeAttentionPlan(stream(), {1, 8})
        .execute(stream(), {sum, total, output(second), lse(second), sum, total});
    return {read(total)[0], read(sum)[7]};
  }
};
SLUICE_ON_EVERY_CONTEXT(MergeAttention);

TEST_P(MergeAttention, PartsWeighAsMuchAsTheirKeys) {
  const auto [lse, value] = merged({std::log(4), 1}, {0, 0});
  EXPECT_NEAR(value, 0.8, 0x1p-9);
  EXPECT_NEAR(lse, std::log(5), 1e-6);
}

TEST_P(MergeAttention, AnEmptyPartMayHoldAnything) {
  const Part empty{-INFINITY, NAN};
  for (const Part result : {merged(empty, {-7, 3}), merged({-7, 3}, empty)}) {
    EXPECT_EQ(result.value, 3);
    EXPECT_EQ(result.lse, -7);
  }
  EXPECT_EQ(merged(empty, empty).value, 0);
  EXPECT_EQ(merged(empty, empty).lse, -INFINITY);
}

TEST_P(MergeAttention, NothingFiniteOverflows) {
  EXPECT_EQ(merged({1e30, 1}, {-1e30, 2}).value, 1);
  EXPECT_EQ(merged({-1e30, 1}, {-1e30, 2}).value, 1.5);
  EXPECT_EQ(merged({0, 0x1.FEp127}, {0, 0x1.FEp127}).value, 0x1.FEp127);
}

TEST_P(MergeAttention, ASpoiltLseSpoilsTheResult) {
  for (const double spoilt : {NAN, INFINITY}) {
    for (const Part result : {merged({spoilt, 1}, {0, 1}), merged({-INFINITY, 0}, {spoilt, 1})}) {
      EXPECT_THAT(result.value, IsNan());
      EXPECT_THAT(result.lse, IsNan());
    }
  }
}

TEST_P(MergeAttention, ChunksOfKeysOf192MergeWithTheGivenScale) {
  const AttentionPlan attention(stream(), {.query_heads = 1,
                                           .kv_heads = 1,
                                           .head_dim = 192,
                                           .max_tokens = 1,
                                           .max_context = 1,
                                           .value_dim = 128});
  // With a key of ones q.k is 192, and so the logit is 2.
  const auto chunk = [&](double key_and_value) {
    const AttentionOperands operands{.query = all(DType::BF16, {1, 1, 192}, 1),
                                     .key = all(DType::BF16, {1, 1, 192}, key_and_value),
                                     .value = all(DType::BF16, {1, 1, 128}, key_and_value),
                                     .output = all(DType::BF16, {1, 1, 128}, NAN),
                                     .lse = all(DType::F32, {1, 1}, NAN),
                                     .scale = 2.F / 192};
    attention.execute(stream(), operands);
    return std::pair{operands.output, operands.lse};
  };
  const auto [first, first_lse] = chunk(1);
  const auto [second, second_lse] = chunk(0);
  MergeAttentionPlan(stream(), {1, 128})
      .execute(stream(), {first, first_lse, second, second_lse, first});
  EXPECT_THAT(read(first_lse), ElementsAre(DoubleNear(2, 1e-5)));
  EXPECT_THAT(read(second_lse), ElementsAre(0));
  EXPECT_THAT(read(first), Each(DoubleNear(0.8808, 0x1p-9)));
}

TEST_P(MergeAttention, BadInputIsRefusedByName) {
  EXPECT_THAT(
      [&] {
        MergeAttentionPlan(stream(), {1, 12});
      },
      refuses("value_dim: expected a multiple of 8 up to 512, got 12"));
  const MergeAttentionPlan plan(stream(), {1, 8});
  const TensorView first = all(DType::BF16, {2, 1, 8}, 1), lse = all(DType::F32, {2, 1}, 0);
  const TensorView others = all(DType::BF16, {3, 2, 1, 8}, 1);
  const TensorView none = all(DType::F32, {3, 2, 1}, 0).slice(0, 0, 0);
  EXPECT_THAT(
      [&] {
        plan.execute(stream(), {first, lse, others, lse, first});
      },
      refuses("others_lse: expected one axis fewer than bf16[3, 2, 1, 8], got f32[2, 1]"));
  EXPECT_THAT(
      [&] {
        plan.execute(stream(), {first, lse, others.slice(0, 0, 0), none, first});
      },
      refuses("others: expected at least one part"));
}

}  // namespace
}  // namespace sluice::merge_attention_test
