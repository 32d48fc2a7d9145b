// AttentionPlan, the merge of its results, and the plans that keep its cache.

#include <cmath>
#include <cstring>

#include "core/sizes.hpp"
#include "differential/trial.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"
#include "ops/attention_fixture.hpp"
#include "ops/bank_fixture.hpp"

namespace sluice::differential_attention_test {
namespace {

using namespace test;

/// With the least alignment that heads of its size need.
TensorView scatter_heads(Trial& trial, const TensorView& heads) {
  const bool is_odd =
      heads.is_set() && byte_size(heads.dtype, heads.shape[heads.rank() - 1]) % 16 != 0;
  return trial.scatter(heads, is_odd ? 8 : 16);
}

TEST_P(DifferentialPaths, Attention) {
  run_trials(24, [](Trial& trial) {
    AttentionSpec spec{.kv_heads = trial.extent(2, 8),
                       .head_dim = trial.pick({32, 64, 64, 80, 96, 120, 128, 128, 256, 512}),
                       .max_context = trial.pick({0, 0, 1 << 16}),
                       .page_size = trial.coin() ? 0 : trial.page_size(),
                       .dtype = trial.pick({DType::BF16, DType::F16}),
                       .causal = trial.between(0, 3) > 0,
                       .window = trial.coin() ? 0 : trial.extent(20, 600),
                       .soft_cap = trial.pick({0.0F, 0.0F, 4.0F}),
                       .portable = trial.portable};
    spec.query_heads = spec.kv_heads * trial.extent(3, 40 / spec.kv_heads);
    if (trial.coin()) spec.cache = DType::E4M3;
    if (trial.between(0, 3) == 0) spec.value_dim = 8 * trial.between(1, 64);
    if (spec.causal && trial.between(0, 2) == 0) spec.chunk = trial.extent(20, 900);
    if (trial.coin()) {
      spec.gate = trial.pick({OutputGate::Sigmoid, OutputGate::Softplus});
      spec.gate_per_head = trial.coin();
    }
    spec.tree = spec.causal && trial.between(0, 3) == 0;
    spec.batch_invariant = trial.between(0, 3) == 0;
    const bool has_equal_shares = trial.between(0, 2) == 0;
    std::vector<Lengths> lengths(trial.extent(3, 12));
    const int64_t most_queries = trial.extent(4, 150);
    for (auto& [queries, keys] : lengths) {
      queries = has_equal_shares ? most_queries : trial.between(0, most_queries);
      keys = trial.between(0, 9) == 0 ? 0 : queries + trial.extent(30, 2000) - 1;
    }
    AttentionCase given(spec, lengths, trial.between(0, 1000));
    given.spec.max_tokens += trial.pick({0, 0, 100});
    given.spec.max_batch += trial.pick({0, 0, 50});
    trial.note(text_of(given.spec));

    AttentionOperands& host = given.operands;
    if (has_equal_shares) {
      host.query_starts = {};
      if (lengths.size() == 1 && lengths[0].keys > 0) host.key_starts = {};
    }
    host.lse = trial.maybe(host.lse);
    host.sinks =
        trial.maybe(trial.normal(trial.pick({DType::F32, spec.dtype}), {spec.query_heads}));
    if (trial.coin()) host.scale = {};
    if (trial.coin()) host.max_query_length = most_queries;
    host.key_scale = trial.pick({1.0F, 0.75F});
    host.value_scale = trial.pick({1.0F, 3.0F});

    using Operands = AttentionOperands;
    Operands operands = host;
    for (const auto heads :
         {&Operands::query, &Operands::key, &Operands::value, &Operands::output}) {
      operands.*heads = scatter_heads(trial, host.*heads);
    }
    for (const auto other :
         {&Operands::lse, &Operands::query_starts, &Operands::key_starts, &Operands::page_table,
          &Operands::key_lengths, &Operands::sinks, &Operands::draft_parents}) {
      operands.*other = trial.scatter(host.*other);
    }
    operands.gate = trial.scatter(host.gate, spec.gate_per_head ? 1 : 16);
    AttentionPlan(trial.stream, given.spec).execute(trial.stream, operands);
    host.output = trial.gather(operands.output);
    host.lse = trial.gather(operands.lse);
    const auto [share, token, head] = attention::deviation(given.spec, host);
    EXPECT_LE(share, 1) << "token " << token << ", head " << head;
  });
}

TEST_P(Differential, MergeAttention) {
  run_trials(100, [](Trial& trial) {
    const MergeAttentionSpec spec{trial.extent(4, 130), 8 * trial.extent(8, 64),
                                  trial.pick({DType::BF16, DType::F16})};
    const int64_t tokens = trial.extent(5, 40);
    const int64_t parts = trial.extent(6, 12);
    trial.note(1 + parts, " parts of ", spec.dtype, Dims{tokens, spec.heads, spec.value_dim});
    const auto lses = [&](const Dims& shape) {
      return generate(DType::F32, shape, [&](int64_t) {
        return trial.between(0, 4) == 0 ? -HUGE_VAL : trial.between(-500, 500) / 100.0;
      });
    };
    MergeAttentionOperands host{
        trial.normal(spec.dtype, {tokens, spec.heads, spec.value_dim}), lses({tokens, spec.heads}),
        trial.normal(spec.dtype, {parts, tokens, spec.heads, spec.value_dim}),
        lses({parts, tokens, spec.heads})};
    if (parts == 1 && trial.coin()) {
      host.others = host.others.reshape(host.first.shape);
      host.others_lse = host.others_lse.reshape(host.first_lse.shape);
    }
    MergeAttentionOperands operands{trial.scatter(host.first, 16), trial.scatter(host.first_lse),
                                    trial.scatter(host.others, 16), trial.scatter(host.others_lse)};
    operands.output = trial.coin() ? operands.first : trial.blank(spec.dtype, host.first.shape, 16);
    operands.lse = trial.maybe(trial.coin() ? operands.first_lse
                                            : trial.blank(DType::F32, host.first_lse.shape));
    host.output = host.first;
    host.lse = host.first_lse;
    MergeAttentionPlan(trial.stream, spec).execute(trial.stream, operands);
    MergeAttentionPlan(trial.host, spec).execute(trial.host, host);
    // Parts may cancel, so a small result keeps the fp32 error of its larger terms.
    expect_within_a_step(trial.gather(operands.output), host.output, 0x1p-6);
    if (!operands.lse.is_set()) return;
    const Values given = values_of(trial.gather(operands.lse)), exact = values_of(host.lse);
    for (size_t i = 0; i < exact.size(); ++i) {
      if (given[i] == exact[i]) continue;
      ASSERT_LT(std::abs(given[i] - exact[i]), 0x1p-21 * (1 + parts + std::abs(exact[i])));
    }
  });
}

TEST_P(Differential, CacheWrite) {
  run_trials(60, [](Trial& trial) {
    const int64_t dim = 8 * trial.extent(8, 64);
    const int64_t value_dim = trial.coin() ? dim : 8 * trial.extent(8, 64);
    const DType dtype = trial.pick({DType::BF16, DType::F16});
    const DType cache = trial.pick({dtype, DType::E4M3});
    const int64_t rotary_dim = trial.pick({int64_t{0}, dim, dim, 2 * trial.between(1, dim / 2)});
    const CacheWriteSpec spec{trial.extent(4, 40) - 1,
                              trial.extent(3, 9),
                              dim,
                              dtype,
                              cache,
                              rotary_dim,
                              trial.coin(),
                              false,
                              value_dim,
                              trial.between(0, 2) == 0,
                              value_dim <= dim && trial.coin()};
    const auto norm_dim = [&](int64_t heads) { return spec.norms_span_heads ? heads * dim : dim; };
    const int64_t tokens = trial.extent(5, 100);
    const int64_t page_size = trial.extent(5, 40);
    const int64_t pages = ceil_div(tokens, page_size) + 1;
    const Dims pool = trial.coin() ? Dims{pages, page_size, spec.kv_heads, dim}
                                   : Dims{pages * page_size, spec.kv_heads, dim};
    Dims value_pool = pool;
    value_pool[pool.rank() - 1] = value_dim;
    trial.note(tokens, " tokens of ", spec.query_heads, " query heads in ", dtype, " to ", cache,
               pool, " and ", value_pool, ", rotary_dim ", rotary_dim, ", interleaved ",
               spec.interleaved, ", norms_span_heads ", spec.norms_span_heads,
               ", normalizes_values ", spec.normalizes_values);

    std::vector<int64_t> slots = permutation(trial, pages * page_size);
    slots.resize(tokens);
    for (int64_t& slot : slots) slot = trial.between(0, 5) == 0 ? -1 : slot;
    const auto floats = [&](const Dims& shape) {
      return trial.normal(trial.pick({DType::F32, dtype}), shape);
    };
    CacheWriteOperands host{.key = trial.normal(dtype, {tokens, spec.kv_heads, dim}),
                            .value = trial.normal(dtype, {tokens, spec.kv_heads, value_dim}),
                            .key_cache = filled(cache, pool, 7),
                            .value_cache = filled(cache, value_pool, 5),
                            .slots = index_tensor(trial.index_type(), slots),
                            .key_norm = trial.maybe(floats({norm_dim(spec.kv_heads)})),
                            .epsilon = trial.pick({1e-6F, 0.25F}),
                            .key_scale = trial.pick({1.0F, 0.3F}),
                            .value_scale = trial.pick({1.0F, 0.003F})};
    if (spec.query_heads > 0) {
      host.query = trial.normal(dtype, {tokens, spec.query_heads, dim});
      host.query_output = trial.maybe(filled(dtype, host.query.shape, 3));
      host.query_norm = trial.maybe(floats({norm_dim(spec.query_heads)}));
    }
    if (rotary_dim > 0) {
      host.positions = index_tensor(trial.index_type(), permutation(trial, tokens));
      host.cos_sin = floats({tokens, rotary_dim});
    }

    using Operands = CacheWriteOperands;
    const auto all_heads = {&Operands::query,        &Operands::key,       &Operands::value,
                            &Operands::query_output, &Operands::key_cache, &Operands::value_cache};
    Operands operands = host;
    for (const auto heads : all_heads) operands.*heads = scatter_heads(trial, host.*heads);
    for (const auto other : {&Operands::slots, &Operands::positions, &Operands::cos_sin,
                             &Operands::query_norm, &Operands::key_norm}) {
      operands.*other = trial.scatter(host.*other);
    }
    CacheWritePlan(trial.stream, spec).execute(trial.stream, operands);
    CacheWritePlan(trial.host, spec).execute(trial.host, host);
    // RoPE subtracts, so a small result keeps the fp32 error of its larger terms.
    for (const auto heads : all_heads) {
      if ((host.*heads).is_set())
        expect_within_a_step(trial.gather(operands.*heads), host.*heads, 0x1p-6);
    }
  });
}

TEST_P(Differential, PageCopy) {
  run_trials(100, [](Trial& trial) {
    const PageCopySpec spec{trial.extent(5, 40),
                            trial.extent(3, 8),
                            8 * trial.extent(6, 64),
                            trial.pick({DType::BF16, DType::F16, DType::E4M3}),
                            false,
                            8 * trial.extent(6, 64)};
    const int64_t pages = 1 + trial.extent(6, 30);
    const Dims pool{pages, spec.page_size, spec.kv_heads, spec.head_dim};
    trial.note(spec.cache, pool);
    // The first pages of a random order are overwritten, from any of the others.
    const std::vector<int64_t> order = permutation(trial, pages);
    const int64_t copies = trial.between(1, pages - 1);
    std::vector<int64_t> sources(copies), destinations(copies);
    Ints origins = count_from(0, pages);
    for (int64_t i = 0; i < copies; ++i) {
      sources[i] = trial.between(0, 7) == 0 ? -1 : order[trial.between(copies, pages - 1)];
      destinations[i] = trial.between(0, 7) == 0 ? -1 : order[i];
      if (sources[i] >= 0 && destinations[i] >= 0) origins[destinations[i]] = sources[i];
    }
    const TensorView keys = trial.normal(spec.cache, pool);
    const TensorView values = trial.normal(
        spec.cache, {pages, spec.page_size, spec.kv_heads, attention::value_dim(spec)});
    const PageCopyOperands operands{scatter_heads(trial, keys), scatter_heads(trial, values),
                                    trial.shift(index_tensor(trial.index_type(), sources)),
                                    trial.shift(index_tensor(trial.index_type(), destinations))};
    PageCopyPlan(trial.stream, spec).execute(trial.stream, operands);
    EXPECT_TRUE(bytes_of(trial.gather(operands.key_cache)) == bytes_of(take_rows(keys, origins)));
    EXPECT_TRUE(bytes_of(trial.gather(operands.value_cache)) ==
                bytes_of(take_rows(values, origins)));
  });
}

TEST_P(Differential, Advance) {
  run_trials(200, [](Trial& trial) {
    const int64_t page_size = 1 << trial.between(0, 8);
    const int64_t batch = trial.extent(9, 3000);
    const int64_t width = trial.extent(9, 40);
    trial.note(batch, " sequences of up to ", width, " pages of ", page_size);
    const std::vector<int64_t> table = permutation(trial, batch * width);
    std::vector<int64_t> starts{trial.pick({0, 0, 3})};
    std::vector<int64_t> positions(starts[0], 0), slots(starts[0], -1), before, after;
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      const int64_t first = before.emplace_back(trial.between(0, width * page_size));
      const int64_t end =
          after.emplace_back(std::min(first + trial.extent(9, 300) - 1, width * page_size));
      for (int64_t position = first; position < end; ++position) {
        positions.push_back(position);
        slots.push_back(table[sequence * width + position / page_size] * page_size +
                        position % page_size);
      }
      starts.push_back(std::ssize(slots));
    }
    const int64_t tokens = starts.back() + trial.pick({0, 0, 5});
    positions.resize(tokens, 0);
    slots.resize(tokens, -1);

    const auto words = [&](const std::vector<int64_t>& values) {
      return index_tensor(trial.pick({DType::I32, DType::U32}), values);
    };
    const std::vector<int64_t> stale(tokens, 77);
    const AdvanceOperands operands{
        trial.shift(words(starts)), trial.scatter(words(table).reshape({batch, width})),
        trial.shift(words(before)), trial.shift(words(stale)), trial.shift(words(stale))};
    AdvancePlan(trial.stream, {page_size}).execute(trial.stream, operands);
    EXPECT_TRUE(bytes_of(trial.gather(operands.lengths)) == bytes_of(words(after)));
    EXPECT_TRUE(bytes_of(trial.gather(operands.positions)) == bytes_of(words(positions)));
    EXPECT_TRUE(bytes_of(trial.gather(operands.slots)) == bytes_of(words(slots)));
  });
}

}  // namespace
}  // namespace sluice::differential_attention_test
