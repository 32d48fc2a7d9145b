#include <cmath>

#include "ops/attention_fixture.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

/// Three tokens as slices of a fused tensor, and two pools of 3 pages of 4 slots that hold 7.
struct Write {
  Write(const Stream& stream, const CacheWriteSpec& spec) : plan(stream, spec) {
    Random random(1);
    const int64_t dim = spec.head_dim;
    const int64_t queries = spec.query_heads;
    const int64_t kv = spec.kv_heads;
    fused = to_device(stream, random.normal(spec.dtype, {3, queries + 2 * kv, dim}));
    pools = to_device(stream, filled(spec.cache.value_or(spec.dtype), {6, 4, kv, dim}, 7));
    operands = {.query = queries > 0 ? fused.slice(1, 0, queries) : TensorView{},
                .key = fused.slice(1, queries, queries + kv),
                .value = fused.slice(1, queries + kv, queries + 2 * kv),
                .key_cache = pools.slice(0, 0, 3),
                .value_cache = pools.slice(0, 3, 6),
                .slots = device_vector<int64_t>(stream, {9, -1, 2})};
    if (spec.rotary_dim == 0) return;
    operands.positions = device_vector<int32_t>(stream, {4, 0, 1});
    operands.cos_sin =
        to_device(stream, random.normal(DType::F32, {5, spec.rotary_dim.value_or(dim)}));
  }

  CacheWritePlan plan;
  TensorView fused;
  TensorView pools;
  CacheWriteOperands operands;
};

using CacheWrite = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(CacheWrite);

TEST_P(CacheWrite, AQuarterTurnExchangesPartners) {
  for (const bool interleaved : {false, true}) {
    Write write(stream(), {.query_heads = 1,
                           .kv_heads = 1,
                           .head_dim = 16,
                           .rotary_dim = 4,
                           .interleaved = interleaved});
    stream().copy_blocking(write.fused,
                           generate(DType::BF16, {3, 3, 16}, [](int64_t i) { return i % 16 + 1; }));
    write.operands.cos_sin =
        to_device(stream(), generate(DType::BF16, {5, 4}, [](int64_t i) { return i % 4 / 2; }));
    write.operands.value_scale = 0.5;
    write.plan.execute(stream(), write.operands);

    Values turned = interleaved ? Values{-2, 1, -4, 3} : Values{-3, -4, 1, 2};
    while (turned.size() < 16) turned.push_back(static_cast<double>(turned.size()) + 1);
    const TensorView slots = to_host(stream(), write.pools).reshape({24, 16});
    for (int64_t slot = 0; slot < 12; ++slot) {
      const bool written = slot == 9 || slot == 2;
      EXPECT_EQ(values_of(slots.slice(0, slot, slot + 1)), written ? turned : Values(16, 7));
      EXPECT_EQ(values_of(slots.slice(0, 12 + slot, 13 + slot))[2], written ? 6 : 7);
    }
    // The token with no slot still has its query turned.
    EXPECT_EQ(values_of(to_host(stream(), write.fused).reshape({9, 16}).slice(0, 3, 4)), turned);
    EXPECT_THAT(write.plan.status().take_blocking(), IsEmpty());
  }
}

TEST_P(CacheWrite, NormsAndSaturates) {
  Write write(stream(), {.kv_heads = 1, .head_dim = 16, .cache = DType::E4M3, .rotary_dim = 0});
  stream().fill(write.fused, -1000);
  write.operands.key_norm = to_device(stream(), filled(DType::BF16, {16}, 3));
  write.operands.key_scale = 2;
  write.operands.value_scale = 1;
  write.plan.execute(stream(), write.operands);
  const TensorView slots = to_host(stream(), write.pools).reshape({24, 16});
  EXPECT_THAT(values_of(slots.slice(0, 9, 10)), Each(-1.5));
  EXPECT_THAT(values_of(slots.slice(0, 21, 22)), Each(-448));
}

TEST_P(CacheWrite, ANormHoldsWhereSquaresLeaveTheRangeOfF32) {
  for (const double size : {0x1p100, 0x1p-100}) {
    Write write(stream(), {.query_heads = 2, .kv_heads = 1, .head_dim = 64, .rotary_dim = 0});
    stream().fill(write.fused, size);
    write.operands.key_norm = to_device(stream(), filled(DType::BF16, {64}, 3));
    write.operands.epsilon = 0;
    write.plan.execute(stream(), write.operands);
    const TensorView slots = to_host(stream(), write.pools).reshape({24, 64});
    EXPECT_THAT(values_of(slots.slice(0, 9, 10)), Each(3));
    EXPECT_THAT(values_of(slots.slice(0, 21, 22)), Each(size));
    EXPECT_THAT(values_of(to_host(stream(), write.fused)), Each(size));
  }
}

TEST_P(CacheWrite, ANormMaySpanAllHeadsOfATokenInPlace) {
  // More heads than a block takes at once. One in four is not zero, so the rms is half of its size.
  constexpr int64_t kHeads = 72, kDim = 128;
  for (const double size : {3.0, 0x1p100, 0x1p-100}) {
    Write write(stream(), {.query_heads = kHeads,
                           .kv_heads = 4,
                           .head_dim = kDim,
                           .rotary_dim = 0,
                           .norms_span_heads = true});
    const auto is_set = [](int64_t i) { return i / kDim % 4 == 3; };
    stream().copy_blocking(write.fused, generate(DType::BF16, write.fused.shape,
                                                 [&](int64_t i) { return is_set(i) ? size : 0; }));
    const auto weight = [](int64_t i) { return i % 251; };
    write.operands.query_norm = to_device(stream(), generate(DType::BF16, {kHeads * kDim}, weight));
    write.operands.key_norm = to_device(stream(), generate(DType::F32, {4 * kDim}, weight));
    write.operands.epsilon = 0;
    write.plan.execute(stream(), write.operands);
    const auto normed = [&](int64_t heads) {
      return values_of(generate(DType::BF16, {heads * kDim},
                                [&](int64_t i) { return is_set(i) ? 2 * weight(i) : 0; }));
    };
    EXPECT_EQ(values_of(to_host(stream(), write.fused).slice(0, 2, 3).slice(1, 0, kHeads)),
              normed(kHeads));
    const TensorView slots = to_host(stream(), write.pools).reshape({24, 4 * kDim});
    EXPECT_EQ(values_of(slots.slice(0, 9, 10)), normed(4));
    EXPECT_EQ(values_of(slots.slice(0, 21, 22)).back(), size);
  }
}

TEST_P(CacheWrite, ValuesMayBeTheNormOfTheRawKeysOfAPartlyRotatedHeadOf512) {
  Write write(stream(),
              {.query_heads = 2, .kv_heads = 1, .head_dim = 512, .normalizes_values = true});
  const auto sign = [](int64_t i) { return i % 512 < 256 ? 1 : -1; };
  stream().copy_blocking(write.fused, generate(DType::BF16, write.fused.shape,
                                               [&](int64_t i) { return 5 * sign(i); }));
  // A quarter turn for the first 64 pairs, and none for the others.
  write.operands.cos_sin = to_device(stream(), generate(DType::F32, {5, 512}, [](int64_t i) {
                                       return (i % 256 < 64) == (i % 512 >= 256) ? 1 : 0;
                                     }));
  write.operands.value = write.operands.key;
  write.operands.key_norm = to_device(stream(), filled(DType::BF16, {512}, 3));
  write.plan.execute(stream(), write.operands);
  const TensorView slots = to_host(stream(), write.pools).reshape({24, 512});
  EXPECT_EQ(values_of(slots.slice(0, 9, 10)),
            values_of(generate(DType::BF16, {512},
                               [&](int64_t i) { return i % 256 < 64 ? 3 : 3 * sign(i); })));
  EXPECT_EQ(values_of(slots.slice(0, 21, 22)), values_of(generate(DType::BF16, {512}, sign)));
}

TEST_P(CacheWrite, PartlyRotatedQueriesLeaveTheGatesBetweenThem) {
  Write write(stream(), {.query_heads = 2, .kv_heads = 1, .head_dim = 256, .rotary_dim = 64});
  const TensorView projected = to_device(stream(), filled(DType::BF16, {3, 2, 512}, 5));
  write.operands.query = projected.slice(2, 0, 256);
  write.operands.query_norm = to_device(stream(), filled(DType::F32, {256}, 2));
  write.operands.cos_sin =
      to_device(stream(), generate(DType::F32, {5, 64}, [](int64_t i) { return i % 64 / 32; }));
  write.plan.execute(stream(), write.operands);
  const TensorView expected = generate(DType::BF16, projected.shape, [](int64_t i) {
    return i % 512 < 32 ? -2 : i % 512 < 256 ? 2 : 5;
  });
  EXPECT_EQ(values_of(to_host(stream(), projected)), values_of(expected));
}

TEST_P(CacheWrite, KeysAndValuesMayBeTheHalvesOfOnePoolByHeads) {
  Write write(stream(), {.kv_heads = 2, .head_dim = 64, .rotary_dim = 0});
  const TensorView pool = to_device(stream(), filled(DType::BF16, {3, 2, 4, 128}, 0));
  write.operands.key_cache = transposed(pool.slice(3, 0, 64), 1, 2);
  write.operands.value_cache = transposed(pool.slice(3, 64, 128), 1, 2);
  write.plan.execute(stream(), write.operands);
  PageCopyPlan(stream(), {4, 2, 64})
      .execute(stream(), {write.operands.key_cache, write.operands.value_cache,
                          device_vector<int>(stream(), {2}), device_vector<int>(stream(), {1})});

  // Token 0 has slot 9: the second place of page 2.
  const TensorView heads = to_host(stream(), write.fused).reshape({12, 64});
  const TensorView halves = to_host(stream(), pool).reshape({48, 64});
  for (int i = 0; i < 8; ++i) {
    const int page = 1 + i / 4, head = i / 2 % 2, is_value = i % 2;
    const int at = ((page * 2 + head) * 4 + 1) * 2 + is_value;
    const int from = 2 * is_value + head;
    EXPECT_EQ(values_of(halves.slice(0, at, at + 1)), values_of(heads.slice(0, from, from + 1)));
  }
}

TEST_P(CacheWrite, BadSlotsAndPositionsAreReported) {
  Write write(stream(), {.query_heads = 2, .kv_heads = 1, .head_dim = 64});
  const std::vector<uint8_t> before = bytes_of(to_host(stream(), write.fused));
  write.operands.positions = device_vector<int32_t>(stream(), {5, -1, INT32_MIN});
  write.operands.slots = device_vector<int32_t>(stream(), {-1, -1, -1});
  write.plan.execute(stream(), write.operands);
  EXPECT_THAT(write.plan.status().take_blocking(), IsEmpty());
  write.operands.slots = device_vector<int64_t>(stream(), {12, -2, int64_t{1} << 32});
  write.plan.execute(stream(), write.operands);
  EXPECT_THAT(write.plan.status().take_blocking(),
              ElementsAre(Fault::PageId, Fault::SequenceLength));
  EXPECT_THAT(values_of(to_host(stream(), write.pools)), Each(7));
  EXPECT_EQ(bytes_of(to_host(stream(), write.fused)), before);
}

TEST_P(CacheWrite, BadInputIsRefusedByName) {
  EXPECT_THAT([&] { CacheWritePlan(stream(), {1, 1, 20}); }, refuses("head_dim"));
  EXPECT_THAT([&] { CacheWritePlan(stream(), {.kv_heads = 1, .head_dim = 16, .rotary_dim = 7}); },
              refuses("rotary_dim: expected an even number up to 16, got 7"));
  EXPECT_THAT(
      [&] {
        CacheWritePlan(stream(),
                       {.kv_heads = 1, .head_dim = 16, .value_dim = 24, .normalizes_values = true});
      },
      refuses("value_dim: expected at most head_dim, 16, with normalizes_values, got 24"));
  const Write write(stream(), {.query_heads = 2, .kv_heads = 2, .head_dim = 64});
  using Operands = CacheWriteOperands;
  const Operands& good = write.operands;
  const auto with = [&](auto Operands::*field, auto value) {
    Operands operands = good;
    operands.*field = value;
    return [&, operands] { write.plan.execute(stream(), operands); };
  };
  EXPECT_THAT(with(&Operands::query, TensorView{}),
              refuses("query: expected bf16[3, 2, 64], got none"));
  EXPECT_THAT(with(&Operands::value, good.value.slice(0, 0, 2)),
              refuses("value: expected bf16[3, 2, 64]"));
  EXPECT_THAT(with(&Operands::query_output, write.fused.slice(1, 1, 3)), refuses("overlaps key"));
  EXPECT_THAT(with(&Operands::query_output, good.key), refuses("overlaps key"));
  EXPECT_THAT(with(&Operands::value_cache, good.key_cache), refuses("overlaps key_cache"));
  EXPECT_THAT(with(&Operands::slots, good.slots.slice(0, 0, 2)),
              refuses("slots: expected i32, u32 or i64[3]"));
  EXPECT_THAT(with(&Operands::positions, TensorView{}), refuses("positions: expected"));
  EXPECT_THAT(with(&Operands::cos_sin, good.cos_sin.slice(1, 0, 32)),
              refuses("cos_sin: expected f32 or bf16[positions, 64]"));
  EXPECT_THAT(with(&Operands::key_norm, good.slots), refuses("key_norm: expected f32 or bf16[64]"));
  EXPECT_THAT(with(&Operands::epsilon, -1.F), refuses("epsilon"));
  EXPECT_THAT(with(&Operands::key_scale, 0.F), refuses("key_scale"));
}

using CacheWriteOnGpu = OnGpu;

TEST_F(CacheWriteOnGpu, AgreesWithTheHostToOneRounding) {
  using enum DType;
  for (const CacheWriteSpec& spec : {CacheWriteSpec{32, 8, 128},
                                     {7, 1, 64, F16, E4M3},
                                     {6, 2, 80, BF16, BF16, 20},
                                     {3, 3, 96, F16, F16, 48, true},
                                     {2, 1, 256, BF16, E4M3, 6},
                                     {2, 2, 512, BF16, BF16, 512, true}}) {
    const auto results = [&](const Stream& where) {
      Write write(where, spec);
      write.operands.query_norm = to_device(where, Random(2).normal(spec.dtype, {spec.head_dim}));
      write.operands.key_norm = to_device(where, Random(3).normal(F32, {spec.head_dim}));
      write.operands.key_scale = 0.3F;
      write.operands.query_output = where.allocate(spec.dtype, write.operands.query.shape);
      write.plan.execute(where, write.operands);
      return std::array{to_host(where, write.operands.query_output), to_host(where, write.pools)};
    };
    const auto exact = results(Context::host().create_stream());
    const auto given = results(stream());
    for (int part = 0; part < 2; ++part) {
      const DType dtype = exact[part].dtype;
      const double step = dtype == E4M3 ? 0x1p-3 : dtype == BF16 ? 0x1p-7 : 0x1p-10;
      const Values expected = values_of(exact[part]);
      const Values actual = values_of(given[part]);
      size_t different = 0;
      for (size_t i = 0; i < expected.size(); ++i) {
        ASSERT_NEAR(actual[i], expected[i], step * std::max(std::abs(expected[i]), 0x1p-6))
            << spec.head_dim;
        different += actual[i] != expected[i] ? 1 : 0;
      }
      EXPECT_LE(different, expected.size() / 200);
    }
  }
}

TEST_F(CacheWriteOnGpu, SlotsPastTwoToThe31Elements) {
  constexpr int32_t kLast = 1 << 17;
  const TensorView pool = stream().allocate(DType::E4M3, {kLast + 2, 16, 8, 128});
  const TensorView keys = pool.slice(1, 0, 8);
  const TensorView values = pool.slice(1, 8, 16);
  const TensorView threes = to_device(stream(), filled(DType::BF16, {1, 8, 128}, 3));
  stream().fill_bytes(pool.slice(0, kLast, kLast + 2), 0);
  CacheWritePlan(stream(), {.kv_heads = 8, .head_dim = 128, .cache = DType::E4M3, .rotary_dim = 0})
      .execute(stream(), {.key = threes,
                          .value = threes,
                          .key_cache = keys,
                          .value_cache = values,
                          .slots = device_vector<int32_t>(stream(), {8 * kLast})});
  PageCopyPlan(stream(), {8, 8, 128, DType::E4M3})
      .execute(stream(), {keys, values, device_vector<int32_t>(stream(), {kLast}),
                          device_vector<int32_t>(stream(), {kLast + 1})});
  const Values copied = values_of(to_host(stream(), pool.slice(0, kLast + 1, kLast + 2)));
  for (size_t i = 0; i < copied.size(); ++i) ASSERT_EQ(copied[i], i / 1024 % 8 == 0 ? 3 : 0);
}

using PageCopy = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(PageCopy);

TEST_P(PageCopy, CopiesPairsAndSkipsTheRest) {
  const TensorView before = Random(1).normal(DType::F16, {6, 6, 16, 80});
  const TensorView pool = to_device(stream(), before);
  const PageCopyPlan plan(stream(), {16, 3, 80, DType::F16});
  PageCopyOperands operands{transposed(pool.slice(1, 0, 3), 1, 2),
                            transposed(pool.slice(1, 3, 6), 1, 2),
                            device_vector<int32_t>(stream(), {1, 1, -1, 2, 0}),
                            device_vector<int64_t>(stream(), {4, 5, 3, -1, 0})};
  plan.execute(stream(), operands);
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
  operands.sources = device_vector<int32_t>(stream(), {6, 2});
  EXPECT_THAT([&] { plan.execute(stream(), operands); }, refuses("destinations: expected"));
  operands.destinations = device_vector<int32_t>(stream(), {0, -2});
  plan.execute(stream(), operands);
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::PageId));

  const TensorView after = to_host(stream(), pool);
  for (int64_t page = 0; page < 6; ++page) {
    const int64_t source = page >= 4 ? 1 : page;
    EXPECT_TRUE(bytes_of(after.slice(0, page, page + 1)) ==
                bytes_of(before.slice(0, source, source + 1)));
  }
}

}  // namespace
}  // namespace sluice::test
