// LatentWritePlan and LatentGatherPlan. tests/differential has their random cases.

#include <cmath>
#include <numeric>

#include "ops/latent_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::latent_cache_test {
namespace {

using namespace test;
using enum DType;
using testing::Each;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::IsEmpty;

using LatentCache = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(LatentCache);

TEST_P(LatentCache, ABlockedTokenHasDeepSeeksLayout) {
  // Blocks of 448, 1, 0 and -3, and a quarter turn of each pair (1, 2).
  const auto value = [](int64_t i) {
    return i < 512 ? std::array{448, 1, 0, -3}[i / 128] : 1 + i % 2;
  };
  LatentWriteOperands operands{
      .latent = generate(BF16, {1, 576}, value),
      .query = generate(BF16, {1, 2, 64}, [](int64_t i) { return 1 + i % 2; }),
      .cache = generate_bytes({2, 2, 656}, [](int64_t) { return 7; }),
      .slots = integers({2}),
      .positions = integers({0}),
      .cos_sin = generate(F32, {1, 64}, [](int64_t i) { return i >= 32; })};
  EXPECT_THAT(run_plan<LatentWritePlan>(stream(), {.heads = 2, .cache = U8}, operands), IsEmpty());
  const TensorView bytes = operands.cache.reshape({4 * 656});
  const auto part = [&](DType dtype, int64_t first, int64_t count) {
    return values_of(bytes.slice(0, 2 * 656 + first, 2 * 656 + first + byte_size(dtype, count))
                         .reinterpret(dtype, {count}));
  };
  EXPECT_THAT(part(F32, 512, 4), ElementsAre(2, 0x1p-8, 0x1p-127, 0x1p-7));
  for (int block = 0; block < 4; ++block)
    EXPECT_THAT(part(E4M3, 128 * block, 128), Each(std::array{224, 256, 0, -384}[block]));
  const Values turned =
      values_of(generate(BF16, {64}, [](int64_t i) { return i % 2 == 0 ? -2 : 1; }));
  EXPECT_EQ(part(BF16, 528, 64), turned);
  EXPECT_EQ(values_of(operands.query.slice(1, 1, 2)), turned);
  EXPECT_THAT(bytes_of(bytes.slice(0, 0, 2 * 656)), Each(7));
  EXPECT_THAT(bytes_of(bytes.slice(0, 3 * 656, 4 * 656)), Each(7));
}

TEST_P(LatentCache, BadSlotsPositionsAndValuesAreFaults) {
  const auto faults_with = [&](int64_t slot, int64_t position, double value) {
    LatentWriteOperands operands{.latent = filled(BF16, {1, 16}, value),
                                 .cache = filled(E4M3, {1, 2, 16}, 0),
                                 .slots = integers({slot}),
                                 .positions = integers({position}),
                                 .cos_sin = filled(F32, {2, 8}, 0)};
    return run_plan<LatentWritePlan>(stream(), {.latent_dim = 8, .rotary_dim = 8, .cache = E4M3},
                                     operands);
  };
  EXPECT_THAT(faults_with(1, 1, 448), IsEmpty());
  EXPECT_THAT(faults_with(-1, 9, 999), IsEmpty());
  EXPECT_THAT(faults_with(2, 1, 1), ElementsAre(Fault::PageId));
  EXPECT_THAT(faults_with(1, 2, 1), ElementsAre(Fault::SequenceLength));
  EXPECT_THAT(faults_with(1, 1, 999), ElementsAre(Fault::Saturation));
}

TEST_P(LatentCache, AbsorbingGivesTheBitsOfTheTwoPlansApart) {
  Random random(1);
  struct Case {
    LatentWriteSpec spec;
    int64_t tokens;
  };
  for (auto [spec, tokens] :
       {Case{{.heads = 16, .plain_dim = 128, .head_rows = 256}, 1},
        {{.heads = 20, .cache = U8, .plain_dim = 192, .format = WeightFormat::FP8Block}, 37},
        {{.heads = 3,
        .latent_dim = 96,
        .rotary_dim = 0,
        .dtype = F16,
        .plain_dim = 24,
        .format = WeightFormat::NVFP4,
        .head_rows = 40},
         2900},
        {{.heads = 1,
        .latent_dim = 32,
        .rotary_dim = 8,
        .cache = E4M3,
        .interleaved = false,
        .plain_dim = 8},
         9000}}) {
    const int64_t plain = spec.plain_dim, both = spec.latent_dim + spec.rotary_dim;
    const auto normal = [&, dtype = spec.dtype](const Dims& shape) {
      return to_device(stream(), random.normal(dtype, shape));
    };
    MatrixView weight{.codes = random.normal(
                          BF16, {spec.heads * spec.head_rows.value_or(plain), spec.latent_dim})};
    if (spec.format != weight.format) weight = quantize(weight, spec.format);
    std::vector<int64_t> in_order(tokens);
    std::iota(in_order.begin(), in_order.end(), 0);
    const TensorView indices = to_device(stream(), integers(in_order));
    LatentWriteOperands fused{.latent = normal({tokens, both}),
                              .query = normal({tokens, spec.heads, plain + spec.rotary_dim}),
                              .slots = indices,
                              .norm = normal({spec.latent_dim})};
    if (spec.rotary_dim > 0)
      fused.positions = indices, fused.cos_sin = normal({tokens, spec.rotary_dim});
    LatentWriteOperands apart = fused;
    for (LatentWriteOperands* each : {&fused, &apart}) {
      each->query_output = normal({tokens, spec.heads, both});
      each->cache = stream().allocate(spec.cache.value_or(spec.dtype),
                                      {tokens, 1, spec.cache == U8 ? 656 : both});
    }
    fused.weight = upload(stream(), weight);
    LatentWritePlan(stream(), spec).execute(stream(), fused);

    const TensorView absorbed = apart.query_output;
    HeadLinearPlan(stream(), {spec.format, spec.heads, plain, spec.latent_dim, true, spec.head_rows,
                              0, spec.dtype})
        .execute(stream(), {apart.query.slice(2, 0, plain), fused.weight,
                            absorbed.slice(2, 0, spec.latent_dim)});
    apart.query = apart.query.slice(2, plain, plain + spec.rotary_dim);
    apart.query_output = absorbed.slice(2, spec.latent_dim, both);
    if (spec.rotary_dim == 0) spec.heads = 0, apart.query = apart.query_output = {};
    spec.plain_dim = 0;
    spec.head_rows = {};
    LatentWritePlan(stream(), spec).execute(stream(), apart);
    const auto bytes = [&](const TensorView& view) { return bytes_of(to_host(stream(), view)); };
    EXPECT_TRUE(bytes(fused.query_output) == bytes(absorbed)) << tokens;
    EXPECT_TRUE(bytes(fused.cache) == bytes(apart.cache)) << tokens;
  }
}

TEST(LatentCacheChecks, AbsorbingRefusesWhatDoesNotFitByName) {
  const Stream host = Context::host().create_stream();
  const auto with = [&](const std::function<void(LatentWriteSpec&, LatentWriteOperands&)>& spoil) {
    return [&host, spoil] {
      LatentWriteSpec spec{.heads = 2, .latent_dim = 16, .rotary_dim = 0, .plain_dim = 16};
      LatentWriteOperands operands{.latent = filled(BF16, {1, 16}, 1),
                                   .query = filled(BF16, {1, 2, 16}, 1),
                                   .query_output = filled(BF16, {1, 2, 16}, 1),
                                   .cache = filled(BF16, {1, 1, 16}, 1),
                                   .slots = integers({0}),
                                   .weight = {.codes = filled(BF16, {32, 16}, 1)}};
      spoil(spec, operands);
      LatentWritePlan(host, spec).execute(host, operands);
    };
  };
  EXPECT_NO_THROW(with([](auto&, auto&) {})());
  EXPECT_THAT(with([](auto& s, auto&) { s.plain_dim = 12; }), refuses("plain_dim: expected"));
  EXPECT_THAT(with([](auto& s, auto&) { s.heads = 0; }), refuses("heads: expected"));
  EXPECT_THAT(with([](auto& s, auto&) { s.head_rows = 8; }), refuses("head_rows: expected"));
  EXPECT_THAT(with([](auto& s, auto&) { s.plain_dim = 0, s.head_rows = 16; }),
              refuses("head_rows: expected none"));
  EXPECT_THAT(with([](auto& s, auto&) { s.head_rows = 32; }), refuses("weight: expected"));
  EXPECT_THAT(with([](auto&, auto& o) { o.weight = {}; }), refuses("weight: expected"));
  EXPECT_THAT(with([](auto&, auto& o) { o.query_output = {}; }), refuses("query_output: expected"));
  EXPECT_THAT(with([](auto&, auto& o) { o.query_output = o.query; }),
              refuses("query_output: expected memory of its own"));
}

TEST_P(LatentCache, AGatherTakesAChunkOfEachSequence) {
  // Each token holds its slot's number.
  const LatentGatherOperands good{
      .cache = generate(BF16, {4, 2, 16}, [](int64_t i) { return static_cast<int>(i / 16); }),
      .page_table = integers({3, 1, 0, 9}).reshape({2, 2}),
      .key_starts = integers({1, 4, 5}),
      .first_keys = integers({1, 1}),
      .latent = filled(BF16, {6, 8}, -1),
      .rotary = filled(BF16, {6, 3, 8}, -1)};
  const auto expect = [&](LatentGatherOperands operands, const std::vector<double>& rows,
                          const std::vector<Fault>& faults) {
    EXPECT_THAT(run_plan<LatentGatherPlan>(stream(), {8, 8, 2}, operands),
                ElementsAreArray(faults));
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      EXPECT_THAT(values_of(operands.latent.slice(0, row, row + 1)), Each(rows[row])) << row;
      EXPECT_THAT(values_of(operands.rotary.slice(0, row, row + 1)), Each(rows[row])) << row;
    }
  };
  expect(good, {-1, 7, 2, 3, 1, -1}, {});
  LatentGatherOperands bad = good;
  bad.first_keys = integers({2, 2});
  expect(bad, {-1, 2, 3, 0, 0, -1}, {Fault::PageId, Fault::SequenceLength});
  bad = good;
  bad.key_starts = integers({1, 4, 7});
  bad.first_keys = {};
  expect(bad, {-1, 6, 7, 2, 0, 1}, {Fault::SequenceLength});
}

}  // namespace
}  // namespace sluice::latent_cache_test
