#include <numeric>

#include "support/expect_error.hpp"
#include "support/ranks.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

auto refused(const char* text) { return fails_with(ErrorCode::InvalidArgument, text); }

TEST(Shards, RangesDealWholeMultiplesAsEvenlyAsTheyGo) {
  EXPECT_EQ(shard_range(2880, {0, 4, 32}), (Range{0, 736}));
  EXPECT_EQ(shard_range(2880, {2, 4, 32}), (Range{1472, 2176}));
  EXPECT_EQ(shard_range(2880, {3, 4, 128}), (Range{2304, 2880}));
  EXPECT_EQ(shard_range(5, {0, 1, INT64_MAX}), (Range{0, 5}));
  EXPECT_THAT([] { shard_range(256, {0, 3, 128}); }, refused("ranks: expected at most 2"));
  EXPECT_THAT([] { shard_range(256, {3, 3}); }, refused("rank: expected 0 to 2, got 3"));
}

TEST(Shards, ColumnsOfEveryStoredFormJoinUpToTheWhole) {
  Random random(1);
  for (const WeightFormat format : kAllFormats) {
    for (int trial = 0; trial < 20; ++trial) {
      const MatrixView whole = random_stored(random, format, 9, random.pick({384, 450, 1024}));
      if (whole.scale_layout == ScaleLayout::Swizzled || whole.group_index.is_set()) {
        EXPECT_THAT([&] { slice_columns(whole, 0, 128); },
                    fails_with(ErrorCode::Unsupported, "to take columns"));
        continue;
      }
      int64_t multiple = scale_block(format);
      if (format == WeightFormat::INT4) {
        multiple = whole.group_size >= whole.k() ? 8 : std::lcm(whole.group_size, 8);
      }
      const int ranks = static_cast<int>(std::min<int64_t>(3, (whole.k() - 1) / multiple + 1));
      const int64_t row = random.between(0, whole.n() - 1);
      Values joined;
      for (int rank = 0; rank < ranks; ++rank) {
        const MatrixView share = shard_columns(whole, {rank, ranks, multiple});
        validate(share);
        std::ranges::copy(row_of(share, row), std::back_inserter(joined));
      }
      EXPECT_TRUE(same_values(joined, row_of(whole, row))) << format << " trial " << trial;
    }
  }
}

TEST(Shards, ACutThroughABlockOfScalesIsRefusedOnEveryRank) {
  const MatrixView whole =
      quantize({WeightFormat::F32, filled(DType::F32, {384, 384}, 1)}, WeightFormat::FP8Block);
  for (const int rank : {0, 1}) {
    EXPECT_THAT([&] { shard_rows(whole, {rank, 2}); }, refused("a multiple of 128"));
    EXPECT_THAT([&] { shard_columns(whole, {rank, 2}); }, refused("a multiple of 128"));
  }
  EXPECT_THAT([&] { slice_columns(whole, 0, 385); }, refused("within [0, 384], got [0, 385)"));
}

using ShardedProducts = OnEveryRank;
SLUICE_ON_EVERY_CONTEXT(ShardedProducts);

/// Small whole numbers make every sum exact, in any order.
MatrixView exact_weight(WeightFormat format, int64_t n, int64_t k) {
  const auto code = [](int64_t row, int64_t column) { return (row * 7 + column * column) % 9; };
  if (format == WeightFormat::INT4) {
    return int4_matrix(
        Int4Layout::GPTQ, n, k, 32, code,
        [](int64_t row, int64_t group) { return 1 + (row + group) % 5; },
        [](int64_t row, int64_t group) { return 1 << (row + group) % 3; });
  }
  const TensorView values = generate(DType::F32, {n, k}, [&](int64_t i) {
    return (code(i / k, i % k) - 4) << (i / k + i % k / 32) % 3;
  });
  return quantize({WeightFormat::F32, values}, format,
                  {.power_of_two = format == WeightFormat::FP8Block});
}

TensorView multiply(const Stream& stream, const TensorView& input, const MatrixView& matrix) {
  const PackedWeight weight = pack(stream, matrix);
  TensorView output = stream.allocate(DType::F32, {1, matrix.n()});
  LinearPlan(stream, {.weight = weight.spec(), .max_rows = 1, .output = DType::F32})
      .execute(stream, {.input = input, .weight = weight, .output = output});
  return output;
}

TEST_P(ShardedProducts, AddUpOrLieSideBySideToGiveTheWhole) {
  on_every_rank([](const Stream& stream, const Communicator& group) {
    // Each rank takes two shares, so that a lone GPU also has some to add up.
    const int shares = 2 * group.ranks();
    const int64_t size = 128 * shares;
    const TensorView input =
        to_device(stream, generate(DType::BF16, {1, size}, [](int64_t i) { return i % 5 - 2; }));
    for (const auto format : {WeightFormat::MXFP4, WeightFormat::FP8Block, WeightFormat::INT4}) {
      const MatrixView whole = exact_weight(format, size, size);
      Values added(size);
      Values joined;
      for (const int half : {0, 1}) {
        const Shard shard{half * group.ranks() + group.rank(), shares, 128};
        const auto [begin, end] = shard_range(size, shard);
        const TensorView sums =
            multiply(stream, input.slice(1, begin, end), shard_columns(whole, shard));
        group.all_reduce(stream, sums, sums);
        std::ranges::transform(added, values_of(to_host(stream, sums)), added.begin(), std::plus());

        const TensorView gathered = stream.allocate(DType::F32, {size / 2});
        group.all_gather(stream, gathered, multiply(stream, input, shard_rows(whole, shard)));
        std::ranges::copy(values_of(to_host(stream, gathered)), std::back_inserter(joined));
      }
      const Values expected = values_of(to_host(stream, multiply(stream, input, whole)));
      EXPECT_THAT(expected, testing::Contains(testing::Ne(0)));
      EXPECT_EQ(added, expected) << format;
      EXPECT_EQ(joined, expected) << format;
    }
  });
}

}  // namespace
}  // namespace sluice::test
