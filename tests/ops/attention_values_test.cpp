// Inputs whose right results are known without the reference, and inputs that break other
// libraries.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "jit/builtin.hpp"
#include "ops/attention_fixture.hpp"

namespace sluice::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

using AttentionValues = AttentionTest;
SLUICE_ON_EVERY_ATTENTION_PATH(AttentionValues);

constexpr double kInfinity = std::numeric_limits<double>::infinity();
const AttentionSpec kPacked{.query_heads = 1, .kv_heads = 1, .head_dim = 64};
const AttentionSpec kPaged{.query_heads = 8, .kv_heads = 2, .head_dim = 64, .page_size = 16};

int32_t& entry(const TensorView& integers, int64_t index) {
  return static_cast<int32_t*>(integers.data)[index];
}

Values rows(const TensorView& view, int64_t begin, int64_t end) {
  return values_of(view.slice(0, begin, end));
}

/// Every logit is 0, and all values of key j are value(j).
template <class Value>
AttentionCase even_weights(const AttentionSpec& spec, Lengths lengths, Value value) {
  AttentionCase given(spec, {lengths});
  given.operands.query = filled(DType::BF16, given.operands.query.shape, 0);
  given.operands.key = filled(DType::BF16, given.operands.key.shape, 1);
  given.operands.value =
      generate(DType::BF16, given.operands.value.shape, [&](int64_t i) { return value(i / 64); });
  return given;
}

TEST_P(AttentionValues, QueriesBeforeTheFirstKeyGetZero) {
  // The first count takes the decode kernel, and the second the prefill kernel.
  for (const int64_t queries : {4, 40}) {
    AttentionCase given = even_weights(kPacked, {queries, 1}, [](int64_t) { return 1; });
    EXPECT_THAT(run(given), IsEmpty());
    EXPECT_THAT(rows(given.operands.output, 0, queries - 1), Each(0));
    EXPECT_THAT(rows(given.operands.lse, 0, queries - 1), Each(-kInfinity));
    EXPECT_THAT(rows(given.operands.output, queries - 1, queries), Each(1));
    EXPECT_THAT(rows(given.operands.lse, queries - 1, queries), Each(0));
  }
}

TEST_P(AttentionValues, EachHeadOf120GetsTheValueOfItsGroup) {
  AttentionCase given({.query_heads = 21, .kv_heads = 7, .head_dim = 120}, {{1, 1}});
  EXPECT_THAT(run(given), IsEmpty());
  for (int64_t head = 0; head < 21; ++head) {
    EXPECT_EQ(rows(given.operands.output.reshape({21, 120}), head, head + 1),
              rows(given.operands.value.reshape({7, 120}), head / 3, head / 3 + 1));
  }
}

TEST_P(AttentionValues, SequencesWithNoKeysGetZero) {
  for (const AttentionSpec& spec : {kPacked, kPaged}) {
    AttentionCase given(spec, {{1, 0}, {30, 0}});
    EXPECT_THAT(run(given), IsEmpty());
    EXPECT_THAT(values_of(given.operands.output), Each(0));
    EXPECT_THAT(values_of(given.operands.lse), Each(-kInfinity));
  }
}

TEST_P(AttentionValues, AWindowCountsTheCurrentToken) {
  AttentionSpec spec = kPacked;
  spec.window = 4;
  for (const int64_t queries : {1, 30}) {
    AttentionCase given = even_weights(spec, {queries, 100}, [](int64_t key) { return key; });
    EXPECT_THAT(run(given), IsEmpty());
    EXPECT_THAT(rows(given.operands.output, queries - 1, queries), Each((96 + 97 + 98 + 99) / 4.0));
    EXPECT_THAT(values_of(given.operands.lse), Each(DoubleNear(std::log(4), 1e-6)));
  }
}

TEST_P(AttentionValues, ASinkTakesWeightAndGivesNoValue) {
  AttentionCase given = even_weights(kPacked, {2, 1}, [](int64_t) { return 8; });
  given.operands.sinks = filled(DType::F32, {1}, std::log(3));
  EXPECT_THAT(run(given), IsEmpty());
  EXPECT_THAT(rows(given.operands.output, 0, 1), Each(0));
  EXPECT_THAT(rows(given.operands.output, 1, 2), Each(2));
  EXPECT_THAT(values_of(given.operands.lse),
              ElementsAre(DoubleNear(std::log(3), 1e-6), DoubleNear(std::log(4), 1e-6)));
}

TEST_P(AttentionValues, UnusedSlotsMayHoldNaN) {
  AttentionSpec spec = kPaged;
  spec.page_size = 128;
  for (const int64_t queries : {1, 32}) {
    AttentionCase given(spec, {{queries, 32}, {queries, 64}, {queries, 96}, {queries, 48}});
    EXPECT_THAT(run(given), IsEmpty());
    EXPECT_THAT(values_of(given.operands.output), Each(testing::Lt(kInfinity)));
    expect_within_bound(given);
  }
}

TEST_P(AttentionValues, NaNStaysInItsSequence) {
  AttentionCase given(kPacked, {{20, 20}, {20, 20}, {1, 5}, {1, 5}});
  for (const int64_t key : {20, 45}) {
    encode(DType::BF16, Values(64, NAN), given.operands.value.slice(0, key, key + 1).data);
  }
  EXPECT_THAT(run(given), IsEmpty());
  EXPECT_THAT(rows(given.operands.output, 0, 20), Each(testing::Lt(kInfinity)));
  EXPECT_THAT(rows(given.operands.output, 20, 40), Each(testing::IsNan()));
  expect_within_bound(given);
}

TEST_P(AttentionValues, AWindowOverSplitKeys) {
  AttentionSpec spec = kPaged;
  spec.window = 334;
  expect_right({spec, {{300, 4096}}});
  expect_right({spec, {{1, 4096}}});
  // Split, and the last part of the first rows sees no key.
  spec.window = 1100;
  expect_right({spec, {{12, 4096}}});
}

TEST_P(AttentionValues, LongPackedSequencesOfOddLengths) {
  expect_right({kPacked, {{1743, 1743}, {1559, 1559}}});
}

TEST_P(AttentionValues, SlicesOfAFusedTensor) {
  for (const int64_t tokens : {2, 70}) {
    AttentionCase given({.query_heads = 4, .kv_heads = 2, .head_dim = 64}, {{tokens, tokens + 5}});
    const TensorView fused = Random(1).normal(DType::BF16, {tokens + 8, 8, 64});
    given.operands.query_starts = given.operands.key_starts = {};
    given.operands.query = fused.slice(0, 8, tokens + 8).slice(1, 0, 4);
    given.operands.key = fused.slice(0, 3, tokens + 8).slice(1, 4, 6);
    given.operands.value = fused.slice(0, 3, tokens + 8).slice(1, 6, 8);
    given.operands.output = transposed(filled(DType::BF16, {4, tokens, 64}, NAN), 0, 1);
    given.operands.lse = filled(DType::F32, {tokens, 7}, NAN).slice(1, 1, 5);
    given.operands.scale = {};
    expect_right(given);
  }
}

TEST_P(AttentionValues, PoolsWithHeadsBeforeTokens) {
  AttentionCase given(kPaged, {{1, 100}, {50, 70}});
  const TensorView pool = Random(1).normal(DType::BF16, {given.operands.key.shape[0], 4, 16, 64});
  given.operands.key = transposed(pool.slice(1, 0, 2), 1, 2);
  given.operands.value = transposed(pool.slice(1, 2, 4), 1, 2);
  given.operands.page_table.dtype = given.operands.key_lengths.dtype = DType::U32;
  expect_right(given);
}

TEST_P(AttentionValues, WithoutStartsSequencesShareTheTokens) {
  for (const int64_t queries : {1, 3, 10}) {
    AttentionCase given(kPaged, {{queries, 100}, {queries, 0}, {queries, 31}});
    const TensorView starts = std::exchange(given.operands.query_starts, {});
    EXPECT_THAT(run(given), IsEmpty());
    given.operands.query_starts = starts;
    expect_within_bound(given);
  }
}

TEST_P(AttentionValues, BadPagesReadAsZerosAndAreReported) {
  for (const int64_t queries : {1, 20}) {
    for (const int32_t page : {-1, 9, std::numeric_limits<int32_t>::max()}) {
      AttentionCase given(kPaged, {{queries, 60}, {queries, 40}});
      ASSERT_EQ(given.operands.key.shape[0], 9);
      entry(given.operands.page_table, 1) = page;
      EXPECT_THAT(run(given), ElementsAre(Fault::PageId));
      EXPECT_THAT(values_of(given.operands.output), Each(testing::Lt(kInfinity)));
      expect_within_bound(given);
    }
  }
}

TEST_P(AttentionValues, BadPagesOfAnFp8CacheReadAsZeros) {
  AttentionSpec spec = kPaged;
  spec.cache = DType::E4M3;
  for (const int64_t queries : {1, 20}) {
    AttentionCase given(spec, {{queries, 700}, {queries, 40}});
    entry(given.operands.page_table, 5) = -1;
    EXPECT_THAT(run(given), ElementsAre(Fault::PageId));
    expect_within_bound(given);
  }
}

TEST_P(AttentionValues, BadKeyLengthsGiveZeroAndAreReported) {
  for (const int64_t queries : {1, 20}) {
    for (const int32_t length : {-1, 61, 1 << 30}) {
      for (const AttentionSpec& spec : {kPaged, kPacked}) {
        AttentionCase given(spec, {{queries, 60}, {queries, 40}});
        if (spec.page_size > 0) entry(given.operands.key_lengths, 1) = length;
        if (spec.page_size == 0) entry(given.operands.key_starts, 2) = 60 + length;
        EXPECT_THAT(run(given), ElementsAre(Fault::SequenceLength));
        EXPECT_THAT(rows(given.operands.output, queries, 2 * queries), Each(0));
        expect_within_bound(given);
      }
    }
  }
}

TEST_P(AttentionValues, BadQueryRangesAreSkippedAndReported) {
  // The last is in order, but breaks the promise of one query each.
  for (const int32_t end : {-5, 0, 31, 30}) {
    AttentionCase given(kPaged, {{1, 60}, {29, 40}});
    entry(given.operands.query_starts, 2) = end;
    if (end == 30) given.operands.max_query_length = 1;
    EXPECT_THAT(run(given), ElementsAre(Fault::SequenceLength));
    EXPECT_THAT(rows(given.operands.output, 1, 30), Each(testing::IsNan()));
    expect_within_bound(given);
  }
}

TEST_P(AttentionValues, OneGraphServesEveryLength) {
  AttentionCase given(kPaged, {{25, 1200}, {25, 1200}, {25, 1200}});
  const AttentionPlan plan = plan_for(given.spec);
  const AttentionOperands operands = given.on(stream());
  const Graph graph = stream().capture([&] { plan.execute(stream(), operands); });
  using Step = std::array<std::vector<int64_t>, 2>;
  for (const auto& [starts, lengths] : {Step{{{0, 1, 2, 3}, {1, 1, 1}}},
                                        {{{0, 1, 1, 2}, {1200, 0, 65}}},
                                        {{{0, 70, 71, 75}, {70, 1199, 640}}},
                                        {{{0, 0, 0, 0}, {0, 0, 0}}},
                                        {{{0, 0, 9, 10}, {5, 1200, 0}}}}) {
    stream().copy_blocking(operands.query_starts, given.operands.query_starts = integers(starts));
    stream().copy_blocking(operands.key_lengths, given.operands.key_lengths = integers(lengths));
    stream().fill_bytes(operands.output, 0xFF);
    graph.launch(stream());
    fetch_results(given, operands);
    expect_within_bound(given);
    EXPECT_THAT(rows(given.operands.output, starts.back(), 75), Each(testing::IsNan()));
  }
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
}

using AttentionOnGpu = AttentionTest;
INSTANTIATE_TEST_SUITE_P(, AttentionOnGpu,
                         testing::Values(AttentionPath::Gpu, AttentionPath::GpuPortable),
                         path_name);

TEST_P(AttentionOnGpu, TheSameBitsEveryTimeWithOrWithoutDependentLaunch) {
  const AttentionCase given(kPaged, {{1, 9000}, {20, 7000}, {300, 300}, {2, 500}});
  const AttentionPlan plan = plan_for(given.spec);
  const auto chain = [&](bool dependent) {
    set_dependent_launch(dependent);
    AttentionOperands operands = given.on(stream());
    // Each execution's output is the next one's queries.
    for (int i = 0; i < 20; ++i) {
      plan.execute(stream(), operands);
      std::swap(operands.query, operands.output);
    }
    return bytes_of(to_host(stream(), operands.query));
  };
  const std::vector<uint8_t> plain = chain(false);
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(chain(true) == plain);
}

// Two blocks share each SM, so their loads from a stage queue up, and L2 refills it early.
TEST_P(AttentionOnGpu, AFullGpuRefillsNoStageThatIsStillBeingRead) {
  constexpr int64_t kSequences = 32;
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    for (const int64_t queries : {1, 3, 5, 8}) {
      SCOPED_TRACE(testing::Message() << queries << " queries over " << cache);
      AttentionCase one(
          {.query_heads = 64, .kv_heads = 8, .head_dim = 128, .page_size = 16, .cache = cache},
          {{queries, 1024}});
      AttentionSpec spec = one.spec;
      spec.max_tokens = kSequences * queries, spec.max_batch = kSequences, spec.max_context = 4096;
      const auto repeated = [&](const TensorView& view) {
        const TensorView row = to_host(stream(), view).reshape({1, view.size()});
        return repeat_rows(stream(), row, kSequences);
      };
      AttentionOperands all = one.on(stream());
      const Dims shape{spec.max_tokens, 64, 128};
      all.query = repeated(all.query).reshape(shape);
      all.page_table = repeated(all.page_table);
      all.key_lengths = repeated(all.key_lengths).reshape({kSequences});
      all.output = stream().allocate(DType::BF16, shape);
      all.query_starts = all.lse = {};
      const AttentionPlan plan = plan_for(spec);
      const auto result = [&] {
        plan.execute(stream(), all);
        return to_host(stream(), all.output);
      };
      const TensorView first = result();
      const std::vector<uint8_t> bits = bytes_of(first);
      for (int repeat = 0; repeat < 30; ++repeat) ASSERT_TRUE(bytes_of(result()) == bits);
      one.operands.output = first.slice(0, 0, queries);
      one.operands.lse = {};
      expect_within_bound(one);
    }
  }
}

TEST_P(AttentionOnGpu, LengthsAndPagesMayComeFromTheKernelJustBefore) {
  AttentionCase given(kPaged, {{1, 9000}, {1, 700}, {1, 33}});
  const AttentionPlan plan = plan_for(given.spec);
  const AttentionOperands source = given.on(stream());
  const SelectRowsPlan select(stream(), {.dtype = DType::I32});
  const TensorView in_order = to_device(stream(), integers({0, 1, 2}));
  for (const auto member : {&AttentionOperands::key_lengths, &AttentionOperands::page_table}) {
    AttentionOperands operands = source;
    TensorView& late = operands.*member = stream().allocate(DType::I32, (source.*member).shape);
    const Graph graph = stream().capture([&] {
      plan.execute(stream(), source);  // While it runs, the next two have started.
      select.execute(stream(), {.input = source.*member, .indices = in_order, .output = late});
      plan.execute(stream(), operands);
    });
    for (const int stale : {0, 40, 1 << 30}) {
      stream().fill(late, stale);
      graph.launch(stream());
      fetch_results(given, operands);
      expect_within_bound(given);
      EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
    }
  }
}

TEST_P(AttentionOnGpu, KeysPastTwoToThe31Elements) {
  for (const AttentionSpec& spec : {kPaged, kPacked}) {
    AttentionCase given(spec, {{1, 100}, {40, 50}});
    AttentionOperands operands = given.on(stream());
    const int64_t near = operands.key.shape[0];
    const int64_t skipped = (int64_t{1} << 31) / operands.key.strides[0] + 1;
    Dims shape = operands.key.shape;
    shape[0] = skipped + 2 * near;
    const TensorView pool = stream().allocate(DType::BF16, shape);
    stream().copy(pool.slice(0, skipped, skipped + near), operands.key);
    stream().copy(pool.slice(0, skipped + near, shape[0]), operands.value);
    operands.key = pool.slice(0, 0, skipped + near);
    operands.value = pool.slice(0, near, shape[0]);
    const TensorView& places = spec.page_size > 0 ? operands.page_table : operands.key_starts;
    const TensorView moved = to_host(stream(), places);
    for (int64_t i = 0; i < moved.size(); ++i) entry(moved, i) += static_cast<int32_t>(skipped);
    stream().copy_blocking(places, moved);

    plan_for(given.spec).execute(stream(), operands);
    fetch_results(given, operands);
    expect_within_bound(given);
  }
}

constexpr const char* kCountRoughCaps = R"(
#include "attention/kernels/softmax.cuh"
extern "C" __global__ void count_rough_caps(int* count) {
  constexpr float kFactor = 2.88539008f;  // The argument is then the score.
  const unsigned threads = gridDim.x * blockDim.x;
  for (unsigned bits = blockIdx.x * blockDim.x + threadIdx.x; bits <= 0x7F800000; bits += threads) {
    const float score = __uint_as_float(bits | bits << 31);
    const double exact = tanh(double{score});
    const double error = sluice::device::attention::quickly_capped(score, kFactor) - exact;
    if (!(fabs(error) <= 0x1p-16 * fabs(exact) + 0x1p-149)) atomicAdd(count, 1);
  }
})";

class SoftCapOnGpu : public WithStream {
  void SetUp() override { open(Device::cuda(0)); }
};

TEST_F(SoftCapOnGpu, HoppersTanhIsWithinAPartIn2To16OnEveryFloat) {
  const DeviceProperties& device = context().properties();
  if (device.compute_capability != 90) GTEST_SKIP() << "this test needs a Hopper GPU";
  const Module module(context(), Compiler::shared().compile(
                                     BuiltinKernel{"count_rough_caps", kCountRoughCaps}.source(),
                                     device.architecture()));
  const Buffer<int> count = stream().allocate<int>(1);
  stream().fill(count, 0);
  Kernel<int*>(module, "count_rough_caps")
      .launch(stream(), {.grid = {1024}, .block = {256}}, count);
  std::array<int, 1> found{};
  stream().copy_blocking(host_view(found), count);
  EXPECT_EQ(found[0], 0);
}

}  // namespace
}  // namespace sluice::test
