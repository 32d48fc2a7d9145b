#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/fail.hpp"
#include "data.hpp"
#include "latent.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr IndexerScoresSpec kIndexer{.heads = 64, .page_size = 64};

TensorView last_row(const Stream& stream, const TensorView& view) {
  return to_host(stream, view.slice(0, view.shape[0] - 1, view.shape[0]));
}

/// The last token's, beside the host's reference. Rounding errors are far below their bound.
void check_scores(const Stream& stream, const IndexerScoresOperands& timed) {
  constexpr int64_t kPages = 8, kKeys = kPages * kIndexer.page_size;
  const Buffer<int> table(last_row(stream, timed.page_table));
  const auto last_pages = [&](TensorView pool) {
    const Dims shape = pool.shape;
    const int64_t width = pool.size() / shape[0];
    pool.shape = {shape[0], width};
    pool.strides = {pool.strides[0], 1};
    const TensorView pages = stream.allocate(pool.dtype, {kPages, width});
    for (int64_t i = 0; i < kPages; ++i) {
      const int page = table.data()[table.size() - kPages + i];
      stream.copy(pages.slice(0, i, i + 1), pool.slice(0, page, page + 1));
    }
    return to_host(stream, pages);
  };
  const std::array<int, kPages> in_order{0, 1, 2, 3, 4, 5, 6, 7};
  const std::array<int, 1> length{kKeys};
  const TensorView last_scores = timed.scores.slice(1, kSparseContext - kKeys, kSparseContext);
  IndexerScoresOperands sample;
  sample.query = last_row(stream, timed.query);
  sample.weights = last_row(stream, timed.weights);
  sample.key_cache =
      last_pages(timed.key_cache).reshape({kPages, kIndexer.page_size, kIndexer.head_dim});
  sample.key_scales = last_pages(timed.key_scales);
  sample.page_table = host_view(in_order).reshape({1, kPages});
  sample.key_lengths = host_view(length);
  sample.scores = last_row(stream, last_scores);
  sample.lengths = last_row(stream, timed.lengths);
  const Stream host = Context::host().create_stream();
  IndexerScoresPlan(host, kIndexer).execute(host, sample);
  const Buffer<float> given(last_row(stream, last_scores)), exact(sample.scores);
  double errors = 0, squares = 0;
  for (int64_t key = 0; key < kKeys; ++key) {
    errors += std::pow(given.data()[key] - exact.data()[key], 2);
    squares += std::pow(exact.data()[key], 2);
  }
  if (!(errors < 1e-4 * squares))
    throw std::runtime_error(concat("wrong scores for ", timed.query));
}

Row time_scores(const Stream& stream, const SparseBatch& batch, Floor& floor) {
  const auto [heads, dim, page_size, portable, polls] = kIndexer;
  const int64_t tokens = batch.tokens, keys = batch.sequences * kSparseContext,
                pages = keys / page_size;
  std::vector<int> table(pages);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937(1));
  IndexerScoresOperands operands;
  operands.query =
      random_activations(stream, DType::E4M3, tokens * heads, dim).reshape({tokens, heads, dim});
  operands.weights = random_activations(stream, DType::F32, tokens, heads);
  operands.page_table =
      to_device(stream, host_view(table)).reshape({batch.sequences, pages / batch.sequences});
  operands.key_lengths = stream.allocate<int>(batch.sequences);
  operands.scores = stream.allocate(DType::F32, {tokens, kSparseContext});
  operands.lengths = stream.allocate<int>(tokens);
  stream.fill(operands.key_lengths, kSparseContext);
  const int64_t bytes =
      keys * (dim + 4) + operands.query.size_bytes() + operands.scores.size_bytes();
  const int copies = rotation_count(bytes);
  // As vLLM has them: a page's codes, and then its scales.
  const TensorView pool =
      random_activations(stream, DType::E4M3, copies * pages, page_size * (dim + 4));
  TensorView codes = pool;
  codes.shape = {copies * pages, page_size, dim};
  codes.strides = {pool.shape[1], dim, 1};
  const TensorView scales = pool.reinterpret(DType::F32, {copies * pages, pool.shape[1] / 4})
                                .slice(1, page_size * dim / 4, pool.shape[1] / 4);
  stream.copy(scales, random_activations(stream, DType::F32, copies * pages, page_size));
  const IndexerScoresPlan plan(stream, kIndexer);
  const double us = time_us(stream, copies, [&](int copy) {
    operands.key_cache = codes.slice(0, copy * pages, (copy + 1) * pages);
    operands.key_scales = scales.slice(0, copy * pages, (copy + 1) * pages);
    plan.execute(stream, operands);
  });
  check_scores(stream, operands);
  return {{"suite", "sparse"},
          {"case", concat("scores ", batch.name)},
          {"batch", batch.sequences},
          {"context", kSparseContext},
          {"format", "fp8"},
          {"m", tokens},
          {"heads", heads},
          {"us", us},
          {"floor_us", floor.read_us(bytes)}};
}

Row time_top_k(const Stream& stream, const SparseBatch& batch, int64_t context, Floor& floor) {
  const int64_t rows = batch.tokens;
  TopKOperands operands{.output = stream.allocate(DType::I32, {rows, kKeptKeys})};
  const int64_t bytes = 4 * rows * context + operands.output.size_bytes();
  const int copies = rotation_count(bytes);
  const TensorView scores = random_activations(stream, DType::F32, copies * rows, context);
  const TopKPlan plan(stream, {kKeptKeys, rows, context});
  const double us = time_us(stream, copies, [&](int copy) {
    operands.scores = scores.slice(0, copy * rows, (copy + 1) * rows);
    plan.execute(stream, operands);
  });
  const Buffer<int> given(last_row(stream, operands.output)),
      exact(last_row(stream, operands.output));
  const Stream host = Context::host().create_stream();
  TopKPlan(host, plan.spec())
      .execute(host, {.scores = last_row(stream, operands.scores),
                      .output = exact.view().reshape({1, kKeptKeys})});
  if (!std::equal(given.data(), given.data() + kKeptKeys, exact.data()))
    throw std::runtime_error(concat("wrong top-k of ", operands.scores));
  const double floor_us = floor.read_us(bytes);
  return {{"suite", "sparse"},
          {"case", concat("top-k ", batch.name)},
          {"batch", batch.sequences},
          {"context", context},
          {"format", "f32"},
          {"m", rows},
          {"us", us},
          {"floor_us", floor_us},
          {"target_us", 2 * floor_us + 10}};
}

}  // namespace

void run_indexer_cases(const Stream& stream, Report& report) {
  report.expect(7);
  Floor floor(stream);
  for (const SparseBatch& batch : kSparseBatches) report.add(time_scores(stream, batch, floor));
  for (const SparseBatch& batch : kSparseBatches)
    report.add(time_top_k(stream, batch, kSparseContext, floor));
  report.add(time_top_k(stream, kSparseBatches[1], 1 << 20, floor));
}

}  // namespace sluice::bench
