// Attention whose queries are e4m3 too.

#include <gmock/gmock.h>

#include <cmath>

#include "ops/attention_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::attention_fp8_test {
namespace {

using namespace test;
using testing::DoubleNear;
using testing::Each;
using testing::IsEmpty;

using AttentionFp8 = AttentionTest;
SLUICE_ON_EVERY_ATTENTION_PATH(AttentionFp8);

AttentionSpec fp8_spec(int64_t head_dim, int64_t page_size = 0) {
  return {.query_heads = 4,
          .kv_heads = 1,
          .head_dim = head_dim,
          .page_size = page_size,
          .cache = DType::E4M3,
          .query = DType::E4M3};
}

TEST_P(AttentionFp8, DecodeVerifyAndPrefillShareACall) {
  for (const int64_t head_dim : {64, 128, 256}) {
    AttentionCase given(fp8_spec(head_dim, 16), {{1, 300}, {70, 200}, {0, 0}, {5, 17}, {40, 33}});
    given.operands.query_scale = 0.25;
    given.operands.key_scale = 3;
    given.operands.value_scale = 0.7F;
    given.operands.sinks = filled(DType::F32, {4}, 1.5);
    expect_right(given);
  }
}

TEST_P(AttentionFp8, SumsHoldOver128kKeys) {
  // So many queries that no block's share of the keys is short. The host has no such shares.
  const bool is_host = GetParam() == AttentionPath::Host;
  for (const int64_t head_dim : {128, 256}) {
    AttentionCase given(fp8_spec(head_dim), {{is_host ? 1 : 17'000, is_host ? 4096 : 1 << 17}});
    AttentionOperands& operands = given.operands;
    std::memset(operands.query.data, 0, operands.query.size_bytes());
    std::memset(operands.value.data, 0x39, operands.value.size_bytes());
    EXPECT_THAT(run(given), IsEmpty());
    const Values output = values_of(operands.output);
    EXPECT_EQ(std::ranges::count(output, 1.125), std::ssize(output));
  }
}

TEST_P(AttentionFp8, FaintKeysCountBesideOneWithAllTheWeight) {
  // Each has 2^-20 of the first key's weight, which e4m3 could not hold under one scale.
  constexpr int64_t kKeys = 8192, kDim = 128;
  AttentionSpec spec = fp8_spec(kDim);
  spec.causal = false;
  AttentionCase given(spec, {{GetParam() == AttentionPath::Host ? 1 : 5000, kKeys}});
  AttentionOperands& operands = given.operands;
  operands.query =
      generate(DType::E4M3, operands.query.shape, [](int64_t i) { return i % kDim == 0; });
  operands.key =
      generate(DType::E4M3, operands.key.shape, [](int64_t i) { return i == 0 ? 20 : 0; });
  operands.value = generate(DType::E4M3, operands.value.shape,
                            [](int64_t i) { return i < 128 * kDim ? 0 : 256; });
  operands.scale = std::log(2);
  EXPECT_THAT(run(given), IsEmpty());
  const double exact = 256 * (kKeys - 128) / (0x1p20 + kKeys - 1);
  EXPECT_THAT(values_of(operands.output.slice(0, 0, 1)), Each(DoubleNear(exact, 0.01 * exact)));
}

TEST_P(AttentionFp8, OnlyHoppersWideHeadsAreOnFp8TensorCores) {
  const auto is_on_them = [&](AttentionSpec spec) {
    spec.max_tokens = spec.max_context = 512;
    return plan_for(spec).describe(512).find("FP8") != std::string::npos;
  };
  EXPECT_EQ(is_on_them(fp8_spec(128)),
            GetParam() == AttentionPath::Gpu && context().properties().compute_capability == 90);
  EXPECT_FALSE(is_on_them(fp8_spec(64)));
  AttentionSpec invariant = fp8_spec(128);
  invariant.batch_invariant = true;
  EXPECT_FALSE(is_on_them(invariant));
}

TEST_P(AttentionFp8, TheyNeedACacheOfE4M3AndWholeVectors) {
  AttentionSpec spec = fp8_spec(72);
  spec.max_tokens = spec.max_context = 1;
  const auto plan = [&] { (void)plan_for(spec); };
  EXPECT_THAT(plan, refuses("head_dim: expected a multiple of 16 with e4m3 queries, got 72"));
  spec.cache = {};
  EXPECT_THAT(plan, refuses("query: expected bf16, or e4m3 beside a cache of e4m3, got e4m3"));
}

}  // namespace
}  // namespace sluice::attention_fp8_test
