// The plans of MLA and of sparse attention.

#include <cmath>

#include "core/sizes.hpp"
#include "differential/trial.hpp"
#include "ops/attention/latent_cache.hpp"
#include "ops/latent_fixture.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::differential_latent_test {
namespace {

using namespace test;
using enum DType;

void choose_cache(Trial& trial, auto& spec) {
  spec.dtype = trial.pick({BF16, BF16, F16});
  spec.cache = trial.pick({spec.dtype, E4M3, spec.dtype == BF16 ? U8 : F16});
  spec.latent_dim =
      spec.cache == U8 ? 512 : trial.pick<int64_t>({512, 256, 8 * trial.between(1, 64)});
  spec.rotary_dim = trial.pick<int64_t>({0, 64, spec.cache == U8 ? 64 : 8 * trial.between(1, 8)});
}

Dims pool_of(const auto& spec, int64_t pages, int64_t page_size) {
  return {pages, page_size,
          spec.cache == U8 ? 528 + 2 * spec.rotary_dim : spec.latent_dim + spec.rotary_dim};
}

TensorView random_lengths(Trial& trial, int64_t count, int64_t most) {
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = trial.coin() ? most : trial.between(0, most);
  return integers(lengths);
}

/// Distinct slots of a pool, and a few of -1.
TensorView random_slots(Trial& trial, int64_t tokens, int64_t slot_count) {
  std::vector<int64_t> slots = permutation(trial, slot_count);
  slots.resize(tokens);
  for (int64_t& slot : slots) slot = trial.between(0, 5) == 0 ? -1 : slot;
  return index_tensor(trial.index_type(), slots);
}

/// Rows of e4m3 under a scale each. Where fp32 and fp64 round apart, so may a code or a scale.
void expect_like_blocks(const Values& actual, const Values& expected, size_t block) {
  for (size_t first = 0; first < expected.size(); first += block) {
    double largest = 0;
    for (size_t i = first; i < first + block; ++i)
      largest = std::max(largest, std::abs(expected[i]));
    for (size_t i = first; i < first + block; ++i)
      ASSERT_NEAR(actual[i], expected[i], std::abs(expected[i]) / 8 + largest * 0x1p-16) << i;
  }
}

TEST_P(DifferentialPaths, LatentAttention) {
  run_trials(20, [](Trial& trial) {
    LatentAttentionSpec spec{.heads = trial.extent(3, 130),
                             .page_size = trial.page_size(),
                             .causal = trial.between(0, 3) > 0,
                             .sparse = trial.between(0, 2) == 0,
                             .portable = trial.portable};
    choose_cache(trial, spec);
    spec.tree = spec.causal && !spec.sparse && trial.coin();
    spec.batch_invariant = trial.between(0, 3) == 0;
    if (spec.sparse) spec.max_context = trial.extent(20, 700);
    const bool has_equal_shares = trial.coin();
    std::vector<Lengths> lengths(trial.extent(3, 12));
    const int64_t most_queries = trial.extent(3, 9);
    for (auto& [queries, keys] : lengths) {
      queries = has_equal_shares ? most_queries : trial.between(0, most_queries);
      keys = trial.between(0, 9) == 0 ? 0 : queries + trial.extent(30, 1500) - 1;
    }
    LatentCase given(spec, lengths, trial.between(0, 1000));
    trial.note(text_of(given.spec));
    LatentAttentionOperands& host = given.operands;
    if (has_equal_shares) host.query_starts = {};
    if (spec.sparse)
      host.list_lengths = trial.maybe(random_lengths(trial, host.query.shape[0], spec.max_context));
    host.lse = trial.maybe(host.lse);
    host.sinks = trial.maybe(trial.normal(trial.pick({F32, spec.dtype}), {spec.heads}));
    if (trial.coin()) host.max_query_length = most_queries;
    host = run_scattered<LatentAttentionPlan>(trial, given.spec, host);
    EXPECT_LE(given.share_of_bound(), 1);
  });
}

TEST_P(DifferentialPaths, SparseAttention) {
  run_trials(16, [](Trial& trial) {
    SparseAttentionSpec spec{.kv_heads = trial.extent(2, 6),
                             .head_dim = trial.pick({64, 80, 120, 128, 256, 512}),
                             .max_context = trial.extent(20, 2100),
                             .dtype = trial.pick({BF16, F16}),
                             .soft_cap = trial.pick({0.0F, 0.0F, 4.0F}),
                             .portable = trial.portable};
    spec.query_heads = spec.kv_heads * trial.extent(3, 20);
    if (trial.coin()) spec.cache = E4M3;
    if (trial.between(0, 3) == 0) spec.value_dim = 8 * trial.between(1, 64);
    const int64_t tokens = trial.extent(6, 40);
    SparseCase given(spec, trial.pick({0, 1, 16, 48}), tokens, trial.between(0, 1000));
    SparseAttentionOperands& host = given.operands;
    trial.note(host.query, " over ", host.slots, " of ", host.key, " and ", host.value);
    host.list_lengths = trial.maybe(random_lengths(trial, tokens, spec.max_context));
    host.sinks = trial.maybe(trial.normal(F32, {spec.query_heads}));
    host.key_scale = trial.pick({1.0F, 0.75F});
    host.value_scale = trial.pick({1.0F, 3.0F});
    host = run_scattered<SparseAttentionPlan>(trial, given.spec, host);
    EXPECT_LE(given.share_of_bound(), 1);
  });
}

TEST_P(Differential, LatentWrite) {
  run_trials(40, [](Trial& trial) {
    LatentWriteSpec spec{.rotates = trial.between(0, 3) > 0, .interleaved = trial.coin()};
    choose_cache(trial, spec);
    if (spec.rotary_dim > 0) spec.heads = trial.extent(4, 130) - 1;
    const int64_t tokens = trial.extent(5, 60), page_size = trial.extent(5, 40);
    const Dims pool = pool_of(spec, ceil_div(tokens, page_size) + 1, page_size);
    trial.note(tokens, " tokens of ", spec.heads, " heads to ", *spec.cache, pool, ", rotary_dim ",
               spec.rotary_dim);
    const int64_t both = spec.latent_dim + spec.rotary_dim;
    LatentWriteOperands host{
        .latent = trial.normal(spec.dtype, {tokens, both}),
        .cache =
            generate_bytes({byte_size(*spec.cache, element_count(pool))}, [](int64_t) { return 0; })
                .reinterpret(*spec.cache, pool),
        .slots = random_slots(trial, tokens, pool[0] * page_size),
        .norm = trial.maybe(trial.normal(trial.pick({F32, spec.dtype}), {spec.latent_dim})),
        .epsilon = trial.pick({1e-6F, 0.25F})};
    if (spec.cache == E4M3) host.cache_scale = 0.3F;
    if (spec.heads > 0) {
      host.query = trial.normal(spec.dtype, {tokens, spec.heads, spec.rotary_dim});
      host.query_output = trial.maybe(filled(spec.dtype, host.query.shape, 3));
    }
    if (spec.rotates && spec.rotary_dim > 0) {
      host.positions = index_tensor(trial.index_type(), permutation(trial, tokens));
      host.cos_sin = trial.normal(trial.pick({F32, spec.dtype}), {tokens, spec.rotary_dim});
    }
    const LatentWriteOperands given = run_both<LatentWritePlan>(trial, spec, host);
    if (spec.heads > 0) expect_within_a_step(given.query, host.query, 0x1p-6);
    if (host.query_output.is_set())
      expect_within_a_step(given.query_output, host.query_output, 0x1p-6);
    if (spec.cache != U8) return expect_within_a_step(given.cache, host.cache, 0x1p-6);
    for (int64_t slot = 0; slot < pool[0] * page_size; ++slot) {
      Values actual(both), expected(both);
      attention::decode_latent(U8, static_cast<uint8_t*>(given.cache.data) + slot * pool[2],
                               actual);
      attention::decode_latent(U8, static_cast<uint8_t*>(host.cache.data) + slot * pool[2],
                               expected);
      expect_like_blocks(actual, expected, 64);
    }
  });
}

TEST_P(Differential, LatentGather) {
  run_trials(30, [](Trial& trial) {
    LatentAttentionSpec shape{.heads = 1, .page_size = trial.page_size()};
    choose_cache(trial, shape);
    std::vector<Lengths> lengths(trial.extent(4, 20));
    std::vector<int64_t> starts{trial.pick({0, 2})}, first_keys;
    for (auto& [queries, keys] : lengths) {
      keys = trial.extent(9, 200) - 1;
      starts.push_back(starts.back() + keys - first_keys.emplace_back(trial.between(0, keys)));
    }
    const LatentCase source(shape, lengths, trial.between(0, 1000));
    trial.note(text_of(source.spec));
    const int64_t rows = starts.back() + 1;
    LatentGatherOperands host{.cache = source.operands.cache,
                              .page_table = source.operands.page_table,
                              .key_starts = index_tensor(trial.index_type(), starts),
                              .first_keys = trial.maybe(integers(first_keys)),
                              .latent = filled(shape.dtype, {rows, shape.latent_dim}, 5),
                              .cache_scale = source.operands.cache_scale};
    if (shape.rotary_dim > 0) {
      host.rotary = filled(shape.dtype,
                           trial.coin() ? Dims{rows, shape.rotary_dim}
                                        : Dims{rows, trial.extent(3, 9), shape.rotary_dim},
                           5);
    }
    const LatentGatherOperands given = run_both<LatentGatherPlan>(
        trial, {shape.latent_dim, shape.rotary_dim, shape.page_size, shape.dtype, shape.cache},
        host);
    EXPECT_TRUE(bytes_of(given.latent) == bytes_of(host.latent));
    EXPECT_TRUE(shape.rotary_dim == 0 || bytes_of(given.rotary) == bytes_of(host.rotary));
  });
}

TEST_P(Differential, HeadLinear) {
  run_trials(54, [format = size_t{0}](Trial& trial) mutable {
    const auto dim = [&] {
      return trial.coin() ? 8 * trial.extent(8, 64) : trial.pick({128, 192, 512});
    };
    HeadLinearSpec spec{kAllFormats[format++ % kAllFormats.size()], trial.extent(2, 20), dim(),
                        dim(), trial.coin()};
    int64_t& columns = spec.transposed ? spec.output_dim : spec.input_dim;
    spec.first_row = 8 * trial.between(0, 3);
    spec.head_rows = spec.first_row + (spec.transposed ? spec.input_dim : spec.output_dim) +
                     8 * trial.between(0, 2);
    spec.dtype = trial.pick({BF16, F16});
    const int64_t n = spec.heads * *spec.head_rows;
    MatrixView weight;
    if (spec.format == WeightFormat::INT4) {
      columns = round_up(columns, 32);
      const auto up_to = [&](int most) {
        return [&, most](int64_t, int64_t) { return trial.between(1, most); };
      };
      weight = int4_matrix(kInt4Layouts[trial.between(0, 3)], n, columns, 32, up_to(15), up_to(15),
                           up_to(3));
    } else {
      if (!is_plain(spec.format)) columns = round_up(columns, 32);
      const DType stored = spec.format == WeightFormat::F32   ? F32
                           : spec.format == WeightFormat::F16 ? F16
                                                              : BF16;
      weight = {parse_weight_format(name(stored)), trial.normal(stored, {n, columns})};
      if (!is_plain(spec.format)) weight = quantize(weight, spec.format);
    }
    const int64_t tokens = trial.extent(3, 70);
    trial.note(tokens, " tokens by ", spec.format, Dims{n, columns}, " of ", spec.heads,
               " heads, from ", spec.input_dim, " to ", spec.output_dim, ", transposed ",
               spec.transposed);
    const HeadLinearOperands host{
        trial.normal(spec.dtype, trial.coin() ? Dims{tokens, spec.heads, spec.input_dim}
                                              : Dims{tokens, spec.input_dim}),
        weight, filled(spec.dtype, {tokens, spec.heads, spec.output_dim}, 0)};
    HeadLinearOperands operands = host;
    operands.weight = trial.scatter(weight, trial.pick({1, 16, 16}));
    const TensorView output = run_scattered<HeadLinearPlan>(trial, spec, operands).output;
    HeadLinearPlan(trial.host, spec).execute(trial.host, host);
    // Terms cancel, so a small result keeps the fp32 error of sums as large as the others.
    expect_within_a_step(output, host.output, spec.format == WeightFormat::INT4 ? 4 : 0.25);
  });
}

TEST_P(Differential, IndexerWrite) {
  run_trials(30, [](Trial& trial) {
    const int64_t dim = 16 * trial.extent(4, 8);
    const IndexerWriteSpec spec{trial.extent(4, 128), dim,
                                trial.pick({int64_t{0}, dim, 2 * trial.between(1, dim / 2)}),
                                trial.pick({BF16, F16}), trial.coin()};
    const int64_t tokens = trial.extent(5, 40), page_size = trial.extent(5, 64);
    const int64_t pages = ceil_div(tokens, page_size) + 1;
    trial.note(Dims{tokens, spec.heads, dim}, ", rotary_dim ", spec.rotary_dim, ", interleaved ",
               spec.interleaved);
    const auto floats = [&](const Dims& shape) {
      return trial.normal(trial.pick({F32, spec.dtype}), shape);
    };
    IndexerWriteOperands host{trial.normal(spec.dtype, {tokens, dim}),
                              trial.normal(spec.dtype, {tokens, spec.heads, dim}),
                              floats({tokens, spec.heads}),
                              filled(E4M3, {pages, page_size, dim}, 1),
                              filled(F32, {pages, page_size}, 3),
                              filled(E4M3, {tokens, spec.heads, dim}, 0),
                              filled(F32, {tokens, spec.heads}, 0),
                              random_slots(trial, tokens, pages * page_size)};
    host.norm = trial.maybe(floats({dim}));
    if (host.norm.is_set()) host.norm_bias = trial.maybe(floats({dim}));
    if (spec.rotary_dim > 0) {
      host.positions = index_tensor(trial.index_type(), permutation(trial, tokens));
      host.cos_sin = floats({tokens, spec.rotary_dim});
    }
    const IndexerWriteOperands given = run_both<IndexerWritePlan>(trial, spec, host);
    const auto scaled = [&](const TensorView& codes, const TensorView& scales) {
      Values values = values_of(codes);
      const Values factors = values_of(scales);
      for (size_t i = 0; i < values.size(); ++i) values[i] *= factors[i / dim];
      return values;
    };
    expect_like_blocks(scaled(given.key_cache, given.key_scales),
                       scaled(host.key_cache, host.key_scales), dim);
    expect_like_blocks(scaled(given.query_output, given.weights_output),
                       scaled(host.query_output, host.weights_output), dim);
  });
}

TEST_P(DifferentialPaths, IndexerScores) {
  run_trials(20, [](Trial& trial) {
    const IndexerScoresSpec spec{trial.coin() ? trial.extent(4, 128) : trial.pick({32, 64}),
                                 trial.coin() ? 128 : 16 * trial.between(1, 8), trial.page_size(),
                                 trial.portable};
    const bool has_equal_shares = trial.coin();
    const int64_t batch = trial.extent(3, 40), most_queries = trial.extent(3, 300 / batch);
    const int64_t width = trial.extent(40, 3000), table_width = ceil_div(width, spec.page_size);
    std::vector<int64_t> starts{0}, table(batch * table_width);
    for (int64_t i = 0; i < batch; ++i)
      starts.push_back(starts.back() +
                       (has_equal_shares ? most_queries : trial.between(0, most_queries)));
    const int64_t tokens = starts.back() + (has_equal_shares ? 0 : 1), pages = table_width + 2;
    for (int64_t& page : table) page = trial.between(0, pages - 1);
    trial.note(Dims{tokens, spec.heads, spec.head_dim}, " in ", batch, " sequences of up to ",
               width, " keys, page size ", spec.page_size);
    // Every sum of these is exact, even on FP8 tensor cores.
    const auto small = [&](DType dtype, const Dims& shape) {
      return generate(dtype, shape, [&](int64_t) { return trial.between(-3, 3); });
    };
    IndexerScoresOperands host{
        small(E4M3, {tokens, spec.heads, spec.head_dim}),
        small(F32, {tokens, spec.heads}),
        small(E4M3, {pages, spec.page_size, spec.head_dim}),
        small(F32, {pages, spec.page_size}),
        integers(table).reshape({batch, table_width}),
        random_lengths(trial, batch, width),
        has_equal_shares ? TensorView{} : index_tensor(trial.index_type(), starts),
        filled(F32, {tokens, width}, 0.5),
        integers(std::vector<int64_t>(tokens, 7)),
        trial.maybe(integers(std::vector<int64_t>(tokens, 7)))};
    if (trial.coin()) host.max_query_length = most_queries;
    const IndexerScoresOperands given = run_both<IndexerScoresPlan>(trial, spec, host);
    EXPECT_TRUE(values_of(given.scores) == values_of(host.scores));
    EXPECT_EQ(bytes_of(given.lengths), bytes_of(host.lengths));
    EXPECT_TRUE(!host.sequences.is_set() || bytes_of(given.sequences) == bytes_of(host.sequences));
  });
}

TEST_P(Differential, TopK) {
  run_trials(60, [](Trial& trial) {
    const int64_t width =
        trial.coin() ? trial.extent(50, 300'000) : trial.between(1, 2) * trial.extent(9, 40'000);
    const int64_t rows = trial.extent(3, std::min<int64_t>(300, 1'000'000 / width));
    const TopKSpec spec{trial.coin() ? 2048 : trial.extent(9, 4096), rows,
                        width + trial.pick({0, 100'000}), trial.pick({0, 1, 64, 528})};
    // From nearly all ties to none.
    const int64_t levels = int64_t{1} << trial.between(0, 24);
    const double offset = trial.pick({0.0, 0x1p24 - static_cast<double>(levels)});
    trial.note("top ", spec.k, " of ", Dims{rows, width}, " in ", levels, " levels from ", offset);
    TopKOperands host{
        .scores = generate(
            F32, {rows, width},
            [&](int64_t) { return offset + static_cast<double>(trial.between(-levels, levels)); }),
        .lengths = trial.maybe(random_lengths(trial, rows, width)),
        .output = index_tensor(trial.index_type(), std::vector<int64_t>(rows * spec.k, 7))
                      .reshape({rows, spec.k})};
    if (spec.page_size > 0) {
      const int64_t table_width = ceil_div(width, spec.page_size);
      host.page_table =
          integers(permutation(trial, rows * table_width)).reshape({rows, table_width});
      host.sequences = trial.maybe(random_lengths(trial, rows, rows - 1));
    }
    const TopKOperands given = run_both<TopKPlan>(trial, spec, host);
    EXPECT_TRUE(bytes_of(given.output) == bytes_of(host.output));
  });
}

}  // namespace
}  // namespace sluice::differential_latent_test
