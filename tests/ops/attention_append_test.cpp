// An AttentionPlan with `append`, against a CacheWritePlan and plain attention.

#include <gmock/gmock.h>

#include <cmath>

#include "ops/attention/append.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention_fixture.hpp"
#include "plan/launches.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

AttentionSpec appending(int64_t query_heads, int64_t kv_heads, int64_t head_dim) {
  return {.query_heads = query_heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .page_size = 16,
          .append = Append{}};
}

int32_t* words_of(const TensorView& view) { return static_cast<int32_t*>(view.data); }

/// Each sequence's last keys are new. Their slots hold NaN until they are written.
struct AppendCase : AttentionCase {
  AppendCase(const AttentionSpec& shape, const std::vector<Lengths>& lengths,
             bool has_norms = false)
      : AttentionCase(shape, lengths) {
    Random random(2);
    const int64_t tokens = operands.query.shape[0];
    std::vector<int64_t> slots, positions;
    for (int64_t sequence = 0; sequence < spec.max_batch; ++sequence) {
      const auto [queries, keys] = lengths[sequence];
      const int32_t* pages =
          words_of(operands.page_table) + sequence * operands.page_table.shape[1];
      for (int64_t key = keys - queries; key < keys; ++key) {
        positions.push_back(key % kPositions);
        slots.push_back(
            key < 0 ? -1 : pages[key / spec.page_size] * spec.page_size + key % spec.page_size);
      }
    }
    for (const TensorView& pool : {operands.key, operands.value}) {
      const int64_t bytes = byte_size(pool.dtype, pool.strides[1]);
      for (const int64_t slot : slots) {
        if (slot >= 0) std::memset(static_cast<char*>(pool.data) + slot * bytes, 0xFF, bytes);
      }
    }
    operands.slots = integers(slots);
    operands.new_key = random.normal(spec.dtype, {tokens, spec.kv_heads, spec.head_dim});
    operands.new_value =
        random.normal(spec.dtype, {tokens, spec.kv_heads, attention::value_dim(spec)});
    operands.max_query_length =
        std::max<int64_t>(std::ranges::max(lengths, {}, &Lengths::queries).queries, 1);
    if (const int64_t width = append().rotary_dim.value_or(spec.head_dim); width > 0) {
      operands.positions = integers(positions);
      operands.cos_sin = generate(tokens % 2 == 0 ? spec.dtype : DType::F32, {kPositions, width},
                                  [&](int64_t) { return random.between(-8, 8) / 8.0; });
    }
    if (!has_norms) return;
    const auto weight = [&](DType dtype, int64_t heads) {
      return random.normal(dtype, {spec.head_dim * (append().norms_span_heads ? heads : 1)});
    };
    operands.query_norm = weight(spec.dtype, spec.query_heads);
    operands.key_norm = weight(DType::F32, spec.kv_heads);
  }

  [[nodiscard]] Append append() const { return spec.append.value_or(Append{}); }

  static constexpr int64_t kPositions = 97;
};

class AttentionAppend : public AttentionTest {
 protected:
  /// Returns the queries after their norms and RoPE.
  TensorView write_apart(const AppendCase& given, const AttentionOperands& o) const {
    const AttentionSpec& spec = given.spec;
    const auto [rotary_dim, interleaved, span_heads, of_values] = given.append();
    TensorView queries = stream().allocate(spec.dtype, o.query.shape);
    CacheWritePlan(stream(),
                   {spec.query_heads, spec.kv_heads, spec.head_dim, spec.dtype, spec.cache,
                    rotary_dim, interleaved, true, spec.value_dim, span_heads, of_values})
        .execute(stream(),
                 {o.query, o.new_key, o.new_value, queries, o.key, o.value, o.slots, o.positions,
                  o.cos_sin, o.query_norm, o.key_norm, o.epsilon, o.key_scale, o.value_scale});
    return queries;
  }

  /// The cache is that of the plans apart, and the output is attention over it.
  void expect_as_apart(AppendCase given, const AttentionOperands& fused) const {
    const AttentionOperands apart = given.on(stream());
    const TensorView queries = to_host(stream(), write_apart(given, apart));
    EXPECT_TRUE(bytes_of(to_host(stream(), fused.query)) == bytes_of(given.operands.query));
    // A norm's squares may be added in another order.
    const bool is_exact = !fused.key_norm.is_set() && !given.append().normalizes_values;
    for (const auto pool : {&AttentionOperands::key, &AttentionOperands::value}) {
      given.operands.*pool = to_host(stream(), fused.*pool);
      const Values actual = values_of(given.operands.*pool);
      const Values expected = values_of(to_host(stream(), apart.*pool));
      for (size_t i = 0; i < actual.size(); ++i) {
        if (std::isnan(actual[i]) && std::isnan(expected[i])) continue;
        ASSERT_NEAR(actual[i], expected[i], is_exact ? 0 : 0x1p-7 * std::abs(expected[i]) + 1e-6)
            << i;
      }
    }
    fetch_results(given, fused);
    given.operands.query = queries;
    expect_within_bound(given);
  }

  std::vector<Fault> faults_of(const AppendCase& given) const {
    SCOPED_TRACE(text_of(given.spec));
    AttentionSpec spec = given.spec;
    spec.poll_faults = true;
    const AttentionPlan plan = plan_for(spec);
    const AttentionOperands fused = given.on(stream());
    plan.execute(stream(), fused);
    expect_as_apart(given, fused);
    return plan.status().take_blocking();
  }

  void expect_same(const AppendCase& given) const { EXPECT_THAT(faults_of(given), IsEmpty()); }
};
SLUICE_ON_EVERY_ATTENTION_PATH(AttentionAppend);

TEST_P(AttentionAppend, DecodesEveryHeadShape) {
  for (const auto [query_heads, kv_heads, dim] : {std::array{8, 2, 128},
                                                  {16, 2, 64},
                                                  {3, 3, 64},
                                                  {7, 1, 128},
                                                  {5, 1, 64},
                                                  {22, 2, 128},
                                                  {4, 1, 256},
                                                  {8, 1, 256},
                                                  {4, 2, 80}}) {
    AttentionSpec spec = appending(query_heads, kv_heads, dim);
    spec.dtype = query_heads % 2 == 0 ? DType::BF16 : DType::F16;
    expect_same({spec, {{1, 300}}, query_heads > 4});
  }
}

TEST_P(AttentionAppend, DecodesEveryLengthOnEveryClusterSize) {
  for (const int64_t keys : {1, 16, 17, 100, 250, 500, 1025, 2100, 5120, 5121}) {
    expect_same({appending(4, 1, 128), {{1, keys}}});
  }
  expect_same({appending(1, 1, 64), {{1, 10240}}});
  for (const int64_t batch : {2, 9, 17, 32, 33}) {
    std::vector<Lengths> lengths;
    while (std::ssize(lengths) < batch) lengths.push_back({1, 1 + std::ssize(lengths) * 53 % 600});
    expect_same({appending(4, 4, 64), lengths});
  }
}

TEST_P(AttentionAppend, TakesEveryOptionOfTheWriteAndOfAttention) {
  using Change = void (*)(AttentionSpec&);
  for (const Change change : std::initializer_list<Change>{
           [](AttentionSpec& spec) { spec.append = {.rotary_dim = 0}; },
           [](AttentionSpec& spec) { spec.append = {.rotary_dim = 20, .interleaved = true}; },
           [](AttentionSpec& spec) { spec.append = {.rotary_dim = 32, .normalizes_values = true}; },
           [](AttentionSpec& spec) { spec.append = {.norms_span_heads = true}; },
           [](AttentionSpec& spec) { spec.window = 50, spec.page_size = 48; },
           [](AttentionSpec& spec) { spec.chunk = 96, spec.soft_cap = 5; },
           [](AttentionSpec& spec) { spec.gate = OutputGate::Sigmoid, spec.page_size = 256; },
           [](AttentionSpec& spec) { spec.gate = OutputGate::Softplus, spec.gate_per_head = true; },
           [](AttentionSpec& spec) { spec.page_size = 4, spec.value_dim = 64; },
           [](AttentionSpec& spec) { spec.batch_invariant = true; }}) {
    AttentionSpec spec = appending(6, 2, 128);
    change(spec);
    AppendCase given(spec, {{1, 333}, {1, 40}}, true);
    given.operands.sinks = Random(3).normal(DType::F32, {6});
    expect_same(given);
  }
}

TEST_P(AttentionAppend, DividesNewTokensByTheCachesScales) {
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    AttentionSpec spec = appending(4, 2, 128);
    spec.cache = cache;
    AppendCase given(spec, {{1, 70}});
    given.operands.key_scale = 0.5;
    given.operands.value_scale = 3;
    expect_same(given);
  }
}

TEST_P(AttentionAppend, PrefillsAndMixes) {
  expect_same({appending(4, 2, 64), {{70, 70}, {1, 33}, {0, 5}, {3, 200}}, true});
}

TEST_P(AttentionAppend, EmptySequencesShiftTheTokensOfTheOthers) {
  expect_same({appending(8, 2, 128), {{0, 0}, {1, 90}, {0, 20}, {1, 17}, {1, 1}}, true});
}

TEST_P(AttentionAppend, ATokenOfNoSequenceIsStillStored) {
  AppendCase given(appending(4, 1, 64), {{1, 40}, {1, 9}});
  given.operands.page_table = given.operands.page_table.slice(0, 0, 1);
  given.operands.key_lengths = given.operands.key_lengths.slice(0, 0, 1);
  given.operands.query_starts = given.operands.query_starts.slice(0, 0, 2);
  given.spec.max_batch = 1;
  expect_same(given);
}

TEST_P(AttentionAppend, ASequenceSeesWhatAnotherWritesToASharedPage) {
  AppendCase given(appending(4, 2, 128), {{1, 16}, {1, 40}}, true);
  const TensorView& table = given.operands.page_table;
  words_of(table)[table.shape[1]] = words_of(table)[0];
  expect_same(given);
}

TEST_P(AttentionAppend, ASlotOfNoneLeavesTheOldKey) {
  AppendCase given(appending(4, 2, 128), {{1, 30}, {1, 50}});
  words_of(given.operands.key_lengths)[0] = 29;
  words_of(given.operands.slots)[0] = -1;
  words_of(given.operands.positions)[0] = 1000;
  expect_same(given);
}

TEST_P(AttentionAppend, BadSlotsPositionsPagesAndLengthsAreReported) {
  const auto spoiled = [&](TensorView AttentionOperands::*operand, int32_t value) {
    AppendCase given(appending(4, 2, 128), {{1, 70}, {1, 50}});
    words_of(given.operands.key_lengths)[0] = 69;
    words_of(given.operands.*operand)[0] = value;
    return faults_of(given);
  };
  EXPECT_THAT(spoiled(&AttentionOperands::slots, 1 << 20), ElementsAre(Fault::PageId));
  EXPECT_THAT(spoiled(&AttentionOperands::page_table, -7), ElementsAre(Fault::PageId));
  EXPECT_THAT(spoiled(&AttentionOperands::positions, 97), ElementsAre(Fault::SequenceLength));
  EXPECT_THAT(spoiled(&AttentionOperands::key_lengths, 71), ElementsAre(Fault::SequenceLength));
}

TEST_P(AttentionAppend, WhatTheKernelBeforeItChangesIsNotTakenFromAGuess) {
  const AppendCase given(appending(8, 2, 128), {{1, 700}, {1, 300}});
  const AttentionPlan plan = plan_for(given.spec);
  for (const auto member : {&AttentionOperands::page_table, &AttentionOperands::key_lengths,
                            &AttentionOperands::positions}) {
    const AttentionOperands fused = given.on(stream());
    run_after_late_write(stream(), fused.*member, [&] { plan.execute(stream(), fused); });
    expect_as_apart(given, fused);
  }
}

TEST_P(AttentionAppend, ShortSequencesTakeOneLaunchOnHopper) {
  if (GetParam() == AttentionPath::Host) return;
  const AppendCase given(appending(32, 8, 128), {{1, 64}});
  const AttentionOperands operands = given.on(stream());
  int launches = 0;
  const std::function<void(const LaunchRecord&)> count = [&](const auto&) { ++launches; };
  launch_observer = &count;
  plan_for(given.spec).execute(stream(), operands);
  launch_observer = nullptr;
  const bool fuses =
      GetParam() == AttentionPath::Gpu && stream().context().properties().compute_capability == 90;
  EXPECT_EQ(launches, fuses ? 1 : 2);
}

TEST(AttentionAppendKernels, EachHeadSizeCompilesWithNoWarning) {
  KernelList kernels(kHopper);
  for (const int64_t dim : {64, 128, 256}) {
    AttentionSpec spec = appending(8, 1, dim);
    spec.max_tokens = spec.max_context = 1;
    (void)attention::Appender(spec, kernels);
  }
  EXPECT_EQ(kernels.own.size(), 6);
  expect_clean_builds(kernels.own, kHopper);
}

TEST(AttentionAppendChecks, BadSpecsAndOperandsAreRefusedByName) {
  const Stream host = Context::host().create_stream();
  const AppendCase given(appending(4, 2, 64), {{1, 20}});
  const auto with = [&](const auto& change) {
    return [&, change] {
      AttentionSpec spec = given.spec;
      AttentionOperands operands = given.operands;
      change(spec, operands);
      AttentionPlan(host, spec).execute(host, operands);
    };
  };
  EXPECT_THAT(with([](auto& spec, auto&) { spec.page_size = 0; }),
              refuses("page_size: expected a paged cache with append"));
  EXPECT_THAT(with([](auto& spec, auto&) { spec.query = spec.cache = DType::E4M3; }),
              refuses("query: expected bf16 with append, got e4m3"));
  EXPECT_THAT(with([](auto& spec, auto&) { spec.append = Append{.rotary_dim = 66}; }),
              refuses("rotary_dim: expected an even number up to 64"));
  EXPECT_THAT(with([](auto& spec, auto&) { spec.append = {}; }), refuses("new_key: expected none"));
  EXPECT_THAT(with([](auto&, auto& o) { o.slots = {}; }), refuses("slots: expected"));
  EXPECT_THAT(with([](auto&, auto& o) { o.key.read_only = true; }), refuses("key: expected"));
  EXPECT_THAT(with([](auto&, auto& o) { o.value = o.key; }),
              refuses("value: expected memory of its own"));
}

}  // namespace
}  // namespace sluice::test
