// Checks, schedules and compilation, none of which needs a GPU.

#include "attention/schedule.hpp"
#include "ops/attention/reference.hpp"
#include "ops/attention_fixture.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

const AttentionSpec kSpec{.query_heads = 8,
                          .kv_heads = 2,
                          .head_dim = 64,
                          .max_tokens = 8,
                          .max_context = 32,
                          .page_size = 16};

using AttentionChecks = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(AttentionChecks);

TEST_P(AttentionChecks, BadSpecsAreRefusedByName) {
  const auto with = [&](auto AttentionSpec::*field, auto value) {
    AttentionSpec spec = kSpec;
    spec.*field = value;
    return [this, spec] { AttentionPlan(stream(), spec); };
  };
  using Spec = AttentionSpec;
  EXPECT_THAT(with(&Spec::query_heads, 7), refuses("query_heads: expected a multiple of the 2"));
  EXPECT_THAT(with(&Spec::kv_heads, 0), refuses("kv_heads: expected 1 to 1024, got 0"));
  EXPECT_THAT(with(&Spec::head_dim, 76),
              refuses("head_dim: expected a multiple of 8 up to 512, got 76"));
  EXPECT_THAT(with(&Spec::value_dim, 520), refuses("value_dim: expected a multiple of 8 up to"));
  EXPECT_THAT(with(&Spec::max_tokens, INT64_MAX), refuses("max_tokens: expected 1 to"));
  EXPECT_THAT(with(&Spec::max_batch, 0), refuses("max_batch"));
  EXPECT_THAT(with(&Spec::max_context, 1 << 28), refuses("max_context"));
  EXPECT_THAT(with(&Spec::page_size, 24), refuses("page_size: expected 0 or a power of two"));
  EXPECT_THAT(with(&Spec::page_size, INT64_MIN), refuses("page_size"));
  EXPECT_THAT(with(&Spec::dtype, DType::F32), refuses("dtype: expected bf16 or f16, got f32"));
  EXPECT_THAT(with(&Spec::cache, DType::F16), refuses("cache: expected bf16 or e4m3, got f16"));
  EXPECT_THAT(with(&Spec::window, -1), refuses("window"));
  EXPECT_THAT(with(&Spec::soft_cap, NAN), refuses("soft_cap"));
  EXPECT_THAT(with(&Spec::chunk, -1), refuses("chunk: expected 0 to"));
  EXPECT_THAT(with(&Spec::gate, OutputGate{3}), refuses("gate: expected an OutputGate, got"));
  EXPECT_THAT(with(&Spec::gate_per_head, true), refuses("gate: expected Sigmoid or Softplus"));
}

TEST_P(AttentionChecks, BadOperandsAreRefusedByName) {
  const AttentionCase given(kSpec, {{3, 20}, {2, 5}});
  const AttentionPlan plan(stream(), given.spec);
  const AttentionOperands good = given.on(stream());
  const auto with = [&](auto AttentionOperands::*field, auto value) {
    AttentionOperands operands = good;
    operands.*field = value;
    return [&, operands] { plan.execute(stream(), operands); };
  };
  const auto make = [&](DType dtype, const Dims& shape) { return stream().allocate(dtype, shape); };
  using Operands = AttentionOperands;
  using enum DType;
  EXPECT_THAT(with(&Operands::query, make(F16, {5, 8, 64})),
              refuses("query: expected bf16[tokens, 8, 64], got f16[5, 8, 64]"));
  EXPECT_THAT(with(&Operands::query, make(BF16, {9, 8, 64})), refuses("at most 8 tokens"));
  EXPECT_THAT(with(&Operands::query, make(BF16, {5, 8, 72}).slice(2, 4, 68)),
              refuses("query: expected an address that is a multiple of 16"));
  EXPECT_THAT(with(&Operands::query, make(BF16, {5, 8, 68}).slice(2, 0, 64)),
              refuses("query: expected strides that are multiples of 16 bytes"));
  EXPECT_THAT(with(&Operands::key, make(BF16, {64, 2, 64})),
              refuses("key: expected bf16[pages, 16, 2, 64]"));
  EXPECT_THAT(with(&Operands::value, good.value.slice(0, 0, 1)),
              refuses("value: expected bf16[4, 16, 2, 64]"));
  EXPECT_THAT(with(&Operands::output, TensorView{}),
              refuses("output: expected bf16[5, 8, 64], got none"));
  EXPECT_THAT(with(&Operands::output, good.output.slice(0, 0, 4)),
              refuses("output: expected bf16[5, 8, 64]"));
  EXPECT_THAT(with(&Operands::output, good.query), refuses("overlaps query"));
  TensorView folded = good.output;
  folded.strides[0] = 64;
  EXPECT_THAT(with(&Operands::output, folded),
              refuses("output: expected elements that do not overlap"));
  EXPECT_THAT(with(&Operands::lse, make(F32, {8, 5})), refuses("lse: expected f32[5, 8]"));
  EXPECT_THAT(with(&Operands::query_starts, make(F32, {3})),
              refuses("query_starts: expected i32, u32 or i64"));
  EXPECT_THAT(with(&Operands::query_starts, TensorView{}),
              refuses("a multiple of the 2 sequences"));
  EXPECT_THAT(with(&Operands::key_starts, make(I32, {3})), refuses("key_starts: expected none"));
  EXPECT_THAT(with(&Operands::page_table, TensorView{}), refuses("page_table: expected"));
  EXPECT_THAT(with(&Operands::key_lengths, make(I32, {3})),
              refuses("key_lengths: expected i32, u32 or i64[2]"));
  EXPECT_THAT(with(&Operands::sinks, make(F32, {2})), refuses("sinks: expected f32 or bf16[8]"));
  EXPECT_THAT(with(&Operands::scale, 0.F), refuses("scale: expected 2^-40 to 2^40, got 0"));
  EXPECT_THAT(with(&Operands::value_scale, NAN), refuses("value_scale"));
  EXPECT_THAT(with(&Operands::max_query_length, 0), refuses("max_query_length"));
  EXPECT_THAT(bytes_of(to_host(stream(), good.output)), testing::Each(0xFF));
}

TEST_P(AttentionChecks, OneSequenceIsCheckedOnTheHost) {
  AttentionSpec spec = kSpec;
  spec.page_size = 0;
  const AttentionPlan plan(stream(), spec);
  const auto execute = [&](int64_t queries, int64_t keys) {
    AttentionOperands operands = AttentionCase(spec, {{queries, keys}}).on(stream());
    operands.query_starts = operands.key_starts = {};
    return [&, operands] { plan.execute(stream(), operands); };
  };
  EXPECT_THAT(execute(4, 3), refuses("key: expected at least as many keys as the 4 queries"));
  EXPECT_THAT(execute(4, 33), refuses("key: expected at most 32 keys"));
  EXPECT_NO_THROW(execute(0, 0)());
  EXPECT_THAT(
      [&] {
        plan.execute(stream(), AttentionCase(spec, {{1, 1}, {1, 1}}).on(stream()));
      },
      refuses("key_starts: expected at most 1 sequences, got i32[3]"));
}

TEST_P(AttentionChecks, OnlyFp8HeadsOfOddSizesMayLieOnEightBytes) {
  const auto shifted = [&](int64_t head_dim, int64_t bytes) {
    const AttentionCase given({1, 1, head_dim, 1, 1, 1, 0, DType::BF16, DType::E4M3}, {{1, 1}});
    AttentionOperands operands = given.on(stream());
    operands.key =
        to_device(stream(), filled(DType::E4M3, {1, 1, 64}, 1)).slice(2, bytes, bytes + head_dim);
    return [this, spec = given.spec, operands] {
      AttentionPlan(stream(), spec).execute(stream(), operands);
    };
  };
  EXPECT_NO_THROW(shifted(24, 8)());
  EXPECT_THAT(shifted(24, 4), refuses("key: expected an address that is a multiple of 8"));
  EXPECT_THAT(shifted(32, 8), refuses("key: expected an address that is a multiple of 16"));
}

TEST(AttentionBound, OneKeyTooFewIsOutsideIt) {
  AttentionCase given(kSpec, {{1, 1000}});
  given.operands.scale = {};
  const Stream stream = Context::host().create_stream();
  AttentionPlan(stream, given.spec).execute(stream, given.operands);
  EXPECT_LE(attention::deviation(given.spec, given.operands).worst_share_of_bound, 1);
  given.operands.key_lengths = integers({999});
  EXPECT_GT(attention::deviation(given.spec, given.operands).worst_share_of_bound, 1);
}

void expect_to_fit(const AttentionSpec& spec, const DeviceProperties& device) {
  const attention::Schedule schedule = attention::choose_schedule(spec, device);
  for (const attention::Launch* launch : schedule.launches()) {
    EXPECT_LE(launch->tiling.shared_bytes(), device.shared_bytes_per_block) << text_of(spec);
    EXPECT_GE(launch->tiling.stages, 2) << text_of(spec);
    EXPECT_LE(launch->threads * launch->tiling.registers(), 1 << 16) << text_of(spec);
  }
}

TEST(AttentionSchedule, FitsEveryCard) {
  for (const DeviceProperties& device :
       {DeviceProperties{"H100", 90, 132, 227 << 10}, {"L4", 89, 58, 99 << 10}}) {
    for (int64_t head_dim = 8; head_dim <= 512; head_dim += 8) {
      for (const int64_t page_size : {0, 1, 16, 1024}) {
        for (const DType cache : {DType::BF16, DType::E4M3}) {
          AttentionSpec spec{40, 8, head_dim, 100, 1, 100, page_size, DType::BF16, cache};
          spec.value_dim = std::min<int64_t>(head_dim, 128);
          expect_to_fit(spec, device);
          spec.batch_invariant = true;
          spec.value_dim = {};
          expect_to_fit(spec, device);
        }
      }
    }
  }
}

using AttentionKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(AttentionKernels);

TEST_P(AttentionKernels, CompilesWithNoWarning) {
  const DeviceProperties& device = GetParam();
  for (const AttentionSpec& spec :
       {AttentionSpec{32, 8, 128, 100, 1, 100, 16},
        {.query_heads = 8, .kv_heads = 8, .head_dim = 184, .max_tokens = 100, .value_dim = 120},
        {.query_heads = 8, .kv_heads = 8, .head_dim = 128, .max_tokens = 100, .soft_cap = 50},
        {32, 8, 128, 100, 1, 100, 16, DType::BF16, DType::E4M3},
        {.query_heads = 8,
        .kv_heads = 2,
        .head_dim = 128,
        .max_tokens = 100,
        .cache = DType::E4M3,
        .query = DType::E4M3},
        {.query_heads = 8,
        .kv_heads = 1,
        .head_dim = 128,
        .max_tokens = 100,
        .tree = true,
        .batch_invariant = true},
        {.query_heads = 8,
        .kv_heads = 8,
        .head_dim = 64,
        .max_tokens = 100,
        .dtype = DType::F16,
        .cache = DType::E4M3,
        .soft_cap = 30},
        {.query_heads = 16,
        .kv_heads = 2,
        .head_dim = 256,
        .max_tokens = 100,
        .gate = OutputGate::Sigmoid},
        {.query_heads = 8,
        .kv_heads = 2,
        .head_dim = 128,
        .max_tokens = 100,
        .chunk = 8192,
        .gate = OutputGate::Softplus,
        .gate_per_head = true}}) {
    expect_clean_builds(attention::kernels(attention::choose_schedule(spec, device), spec.dtype),
                        device);
  }
  EXPECT_NO_THROW(CacheWritePlan::precompile({32, 8, 128, DType::BF16, DType::E4M3}, device));
  EXPECT_NO_THROW(CacheWritePlan::precompile(
      {.kv_heads = 8, .head_dim = 128, .norms_span_heads = true, .normalizes_values = true},
      device));
  EXPECT_NO_THROW(PageCopyPlan::precompile({16, 8, 128}, device));
  EXPECT_NO_THROW(MergeAttentionPlan::precompile({8, 128}, device));
}

}  // namespace
}  // namespace sluice::test
