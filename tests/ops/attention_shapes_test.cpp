// Every path against the reference, over the shapes and features that choose different code.

#include <cmath>

#include "ops/attention_fixture.hpp"

namespace sluice::test {
namespace {

using AttentionShapes = AttentionTest;
INSTANTIATE_TEST_SUITE_P(, AttentionShapes,
                         testing::Values(AttentionPath::Gpu, AttentionPath::GpuPortable),
                         path_name);

/// Decode, prefill and chunks, short and split, with empty slots among them.
const std::vector<Lengths> kMixture{{1, 700}, {200, 200}, {0, 0}, {2, 17}, {1, 1},
                                    {0, 40},  {45, 1300}, {1, 0}, {1, 129}};

AttentionSpec heads(int64_t query_heads, int64_t kv_heads, int64_t head_dim, int64_t page_size) {
  return {.query_heads = query_heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .page_size = page_size};
}

#define SLUICE_TEST_HEAD_DIM(kDim)                                         \
  TEST_P(AttentionShapes, HeadsOf##kDim) {                                 \
    expect_right({heads(8, 2, kDim, 16), kMixture});                       \
    AttentionSpec packed = heads(6, 2, kDim, 0);                           \
    packed.dtype = DType::F16;                                             \
    expect_right({packed, kMixture});                                      \
  }                                                                        \
  TEST_P(AttentionShapes, Fp8HeadsOf##kDim) {                              \
    AttentionSpec spec = heads(8, 2, kDim, (kDim) == 256 ? 0 : 16);        \
    spec.cache = DType::E4M3;                                              \
    spec.dtype = (kDim) == 64 || (kDim) == 256 ? DType::F16 : DType::BF16; \
    AttentionCase given(spec, kMixture);                                   \
    given.operands.key_scale = 0.75F;                                      \
    given.operands.value_scale = 3;                                        \
    expect_right(given);                                                   \
  }
SLUICE_TEST_HEAD_DIM(32)
SLUICE_TEST_HEAD_DIM(64)
SLUICE_TEST_HEAD_DIM(80)
SLUICE_TEST_HEAD_DIM(96)
SLUICE_TEST_HEAD_DIM(128)
SLUICE_TEST_HEAD_DIM(256)
SLUICE_TEST_HEAD_DIM(512)

TEST_P(AttentionShapes, PaddedAndUnequalHeads) {
  for (const auto [head_dim, value_dim] :
       {std::array{8, 8}, {72, 72}, {160, 64}, {192, 192}, {24, 264}, {328, 40}}) {
    for (const DType cache : {DType::BF16, DType::E4M3}) {
      AttentionSpec spec = heads(4, 2, head_dim, 16);
      spec.value_dim = value_dim;
      spec.cache = cache;
      expect_right({spec, kMixture});
    }
  }
}

TEST_P(AttentionShapes, KeysOf192AndValuesOf128WithAWindowAndSinks) {
  for (const int64_t page_size : {0, 16}) {
    AttentionSpec spec = heads(16, 2, 192, page_size);
    spec.value_dim = 128;
    expect_right({spec, {{1, 5000}, {9, 20000}}});
    spec.window = 128;
    AttentionCase given(spec, kMixture);
    given.operands.sinks = generate(DType::F32, {16}, [](int64_t head) { return head - 6; });
    expect_right(given);
  }
}

TEST_P(AttentionShapes, EveryRatioOfHeads) {
  for (const auto [query_heads, kv_heads] :
       {std::array{3, 3}, {6, 2}, {10, 2}, {14, 2}, {16, 1}, {34, 2}, {71, 1}, {150, 150}}) {
    expect_right({heads(query_heads, kv_heads, 64, 16), {{1, 300}, {30, 150}, {3, 20}}});
  }
}

TEST_P(AttentionShapes, SmallPages) {
  for (const int64_t page_size : {1, 2, 8}) expect_right({heads(4, 2, 128, page_size), kMixture});
}

TEST_P(AttentionShapes, LargePages) {
  for (const int64_t page_size : {32, 256}) expect_right({heads(4, 2, 128, page_size), kMixture});
}

TEST_P(AttentionShapes, PagesThatAreNotPowersOfTwo) {
  for (const int64_t page_size : {48, 80, 528, 1056}) {
    AttentionSpec spec = heads(4, 2, 128, page_size);
    if (page_size == 80) spec.cache = DType::E4M3;
    if (page_size == 528) spec.window = 300;
    expect_right({spec, kMixture});
  }
}

TEST_P(AttentionShapes, AFewQueriesInEachSequence) {
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    AttentionSpec spec = heads(8, 1, 128, 16);
    spec.cache = cache;
    for (const int64_t queries : {2, 3, 5, 8}) {
      AttentionCase given(spec, {{queries, 3000}, {1, 70}, {queries - 1, 1}, {queries, 517}});
      given.operands.max_query_length = queries;
      expect_right(given);
    }
  }
}

TEST_P(AttentionShapes, QueriesOfAnySizeAgainstAnFp8Cache) {
  AttentionSpec spec = heads(8, 1, 128, 16);
  spec.cache = DType::E4M3;
  for (const int exponent : {-35, 35}) {
    AttentionCase given(spec, {{5, 300}});
    const Values queries = values_of(given.operands.query);
    given.operands.query = generate(DType::BF16, given.operands.query.shape, [&](int64_t i) {
      return std::ldexp(queries[i], exponent - static_cast<int>(i % 5 * 6));
    });
    given.operands.scale = std::ldexp(0.5F, -exponent);
    expect_right(given);
  }
}

TEST_P(AttentionShapes, AFewSequencesAmongManyUnusedSlots) {
  for (const auto& [slots, queries] : {std::pair{40, 1}, {1024, 1}, {2500, 5}}) {
    std::vector<Lengths> lengths;
    lengths.reserve(slots);
    for (int i = 0; i < slots; ++i) lengths.push_back({i % 3 == 0 ? 0 : i % queries + 1, 0});
    lengths[7] = lengths.back() = {queries, 900};
    lengths[slots / 2] = {1, 20};
    AttentionCase given(heads(8, 2, 128, 16), lengths);
    given.operands.max_query_length = queries;
    given.operands.sinks = Random(1).normal(DType::F32, {8});
    expect_right(given);
  }
}

TEST_P(AttentionShapes, WindowsCausalOrNot) {
  for (const int64_t page_size : {0, 16}) {
    for (const int64_t window : {0, 1, 16, 128, 333}) {
      AttentionSpec spec = heads(4, 1, 64, page_size);
      spec.window = window;
      expect_right({spec, kMixture});
      spec.causal = false;
      expect_right({spec, kMixture});
    }
  }
}

TEST_P(AttentionShapes, SoftCapAndSinks) {
  AttentionSpec spec = heads(8, 2, 128, 16);
  spec.soft_cap = 4;
  for (const DType dtype : {DType::F32, DType::BF16}) {
    AttentionCase given(spec, kMixture);
    given.operands.sinks = generate(dtype, {8}, [](int64_t head) { return 2.5 * head - 6; });
    expect_right(given);
  }
}

TEST_P(AttentionShapes, Fp8WithAWindowASoftCapAndSinks) {
  for (const auto [head_dim, page_size] : {std::array{64, 0}, {128, 2}, {256, 64}}) {
    AttentionSpec spec = heads(6, 2, head_dim, page_size);
    spec.cache = DType::E4M3;
    spec.window = 333;
    spec.soft_cap = 4;
    AttentionCase given(spec, kMixture);
    given.operands.sinks = generate(DType::F32, {6}, [](int64_t head) { return 2.5 * head - 6; });
    expect_right(given);
  }
}

TEST_P(AttentionShapes, Fp8DecodeOfManyKeys) {
  for (const int64_t head_dim : {64, 128}) {
    AttentionSpec spec = heads(8, 8, head_dim, 16);
    spec.cache = DType::E4M3;
    expect_right({spec, {{1, 9000}, {1, 3}, {0, 0}, {2, 2500}}});
  }
}

TEST_P(AttentionShapes, LogitsThatKeepRising) {
  for (const int64_t head_dim : {64, 128, 256}) {
    AttentionCase given(heads(4, 1, head_dim, 16), kMixture);
    given.operands.scale = 4;
    expect_right(given);
  }
}

TEST_P(AttentionShapes, LongKeysAreMergedInSeveralRounds) {
  for (const int64_t queries : {1, 9}) expect_right({heads(4, 1, 128, 16), {{queries, 40000}}});
  expect_right({heads(2, 1, 256, 16), {{1, 3000}, {70, 5000}, {1, 2}, {9, 3000}}});
  expect_right({heads(2, 1, 512, 16), {{1, 3000}, {20, 9000}}});
}

TEST_P(AttentionShapes, BlocksTakeManyPiecesOfWork) {
  Random random(3);
  for (const int64_t head_dim : {64, 128, 256}) {
    std::vector<Lengths> lengths(150);
    for (auto& [queries, keys] : lengths) {
      queries = random.pick<int64_t>({0, 1, 1, 2, 9, 17});
      keys = random.between(0, 270);
    }
    expect_right({heads(8, 4, head_dim, 16), lengths});
  }
}

TEST_P(AttentionShapes, RandomBatches) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t kv_heads = random.between(1, 3);
    AttentionSpec spec =
        heads(kv_heads * random.between(1, 8), kv_heads, random.pick({64, 128}), 16);
    spec.causal = random.between(0, 3) > 0;
    spec.window = random.coin() ? 0 : random.between(1, 600);
    std::vector<Lengths> lengths(random.between(1, 5));
    for (auto& [queries, keys] : lengths) {
      queries = random.between(0, random.pick({1, 4, 100}));
      keys = random.between(0, random.pick({20, 300, 2500}));
    }
    expect_right({spec, lengths, seed});
  }
}

}  // namespace
}  // namespace sluice::test
