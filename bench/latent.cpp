#include "latent.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "data.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr int64_t kLatentPage = 64;
constexpr int64_t kLatentDim = 512;
constexpr int64_t kBothDims = 576;

int64_t token_bytes(DType cache) { return cache == DType::U8 ? 656 : byte_size(cache, kBothDims); }

TensorView random_latents(const Stream& stream, DType cache, int64_t slots) {
  const Dims shape{slots / kLatentPage, kLatentPage, cache == DType::U8 ? 656 : kBothDims};
  if (cache != DType::U8) return random_activations(stream, cache, slots, kBothDims).reshape(shape);
  std::vector<int> all(slots);
  std::iota(all.begin(), all.end(), 0);
  TensorView pool = stream.allocate(cache, shape);
  LatentWritePlan(stream, {.cache = cache, .rotates = false})
      .execute(stream, {.latent = random_activations(stream, DType::BF16, slots, kBothDims),
                        .cache = pool,
                        .slots = to_device(stream, host_view(all))});
  return pool;
}

/// Of one token, which saw these slots.
void check_latent_token(const Stream& stream, LatentAttentionSpec spec,
                        const LatentAttentionOperands& timed, int64_t token,
                        std::span<const int> slots) {
  const int64_t width = timed.cache.shape[2], count = std::ssize(slots);
  const TensorView rows = timed.cache.reshape({timed.cache.size() / width, width});
  const TensorView seen = stream.allocate(rows.dtype, {count, width});
  SelectRowsPlan(stream, {rows.dtype})
      .execute(stream, {rows, to_device(stream, host_view(slots)), seen});
  std::vector<int> list(count);
  std::iota(list.begin(), list.end(), 0);
  spec.sparse = true;
  const LatentAttentionOperands sample{
      .query = to_host(stream, timed.query.slice(0, token, token + 1)),
      .cache = to_host(stream, seen).reshape({count, 1, width}),
      .output = to_host(stream, timed.output.slice(0, token, token + 1)),
      .slots = host_view(list).reshape({1, count}),
      .scale = timed.scale,
      .cache_scale = timed.cache_scale};
  if (attention::deviation(attention::core_spec(spec), attention::core_operands(sample))
          .worst_share_of_bound > 1)
    throw std::runtime_error(
        concat("wrong output for token ", token, " of ", timed.query, " with ", timed.cache));
}

/// `lists` has each copy's slots for each token or, unless the spec is sparse, its pages.
Row time_latent_case(const Stream& stream, const LatentAttentionSpec& spec, const TensorView& pool,
                     const std::vector<int>& lists, Floor& floor, Row row) {
  const int64_t tokens = spec.max_tokens, keys = spec.max_context;
  const int64_t unit = spec.sparse ? 1 : kLatentPage, width = keys / unit;
  const auto copies = static_cast<int>(std::ssize(lists) / (tokens * width));
  const TensorView tables = to_device(stream, host_view(lists)).reshape({copies * tokens, width});
  const TensorView queries =
      random_activations(stream, spec.dtype, copies * tokens, spec.heads * kBothDims);
  LatentAttentionOperands operands;
  operands.cache = pool;
  operands.output = stream.allocate(spec.dtype, {tokens, spec.heads, kLatentDim});
  operands.scale = 1 / std::sqrt(192.F);
  operands.cache_scale = pool.dtype == DType::E4M3 ? 1.F / 128 : 1;
  stream.fill_bytes(operands.output, 0xFF);
  if (!spec.sparse) {
    operands.key_lengths = stream.allocate<int>(tokens);
    stream.fill(operands.key_lengths, keys);
  }
  const LatentAttentionPlan plan(stream, spec);
  const double us = time_us(stream, copies, [&](int copy) {
    const auto own = [&](const TensorView& all) {
      return all.slice(0, copy * tokens, (copy + 1) * tokens);
    };
    operands.query = own(queries).reshape({tokens, spec.heads, kBothDims});
    (spec.sparse ? operands.slots : operands.page_table) = own(tables);
    plan.execute(stream, operands);
  });
  std::vector<int> slots(keys);
  for (int64_t key = 0; key < keys; ++key)
    slots[key] = static_cast<int>(lists[lists.size() - width + key / unit] * unit + key % unit);
  check_latent_token(stream, spec, operands, tokens - 1, slots);

  const int64_t read = std::min(tokens * keys, pool.shape[0] * kLatentPage);
  const double operations =
      2.0 * static_cast<double>(tokens * keys * spec.heads) * (kBothDims + kLatentDim);
  row.update(
      {{"format", pool.dtype == DType::BF16 ? "bf16" : "fp8-cache"},
       {"m", tokens},
       {"heads", spec.heads},
       {"us", us},
       {"floor_us", floor.read_us(read * token_bytes(pool.dtype) + operands.query.size_bytes() +
                                  operands.output.size_bytes())},
       {"tflops", operations / us / 1e6}});
  return row;
}

/// The last head of the last token, beside the host's reference.
void check_last_head(const Stream& stream, HeadLinearSpec spec, const HeadLinearOperands& timed,
                     const MatrixView& weight) {
  const auto last = [&](const TensorView& view) {
    const int64_t dim = view.shape[2], rows = view.size() / dim;
    return to_host(stream, view.reshape({rows, dim}).slice(0, rows - 1, rows)).reshape({1, 1, dim});
  };
  const TensorView given = last(timed.output), exact = last(timed.output);
  const Stream host = Context::host().create_stream();
  spec.heads = 1;
  HeadLinearPlan(host, spec)
      .execute(host, {last(timed.input),
                      slice_rows(weight, weight.n() - *spec.head_rows, weight.n()), exact});
  std::vector<double> ours(spec.output_dim), theirs(spec.output_dim);
  decode(spec.dtype, given.data, ours);
  decode(spec.dtype, exact.data, theirs);
  const double largest =
      std::abs(std::ranges::max(theirs, {}, [](double x) { return std::abs(x); }));
  for (size_t i = 0; i < ours.size(); ++i) {
    if (!(std::abs(ours[i] - theirs[i]) <= 0x1p-7 * largest))
      throw std::runtime_error(concat("wrong output for ", timed.input, " by ", weight.format));
  }
}

Row time_decode(const Stream& stream, LatentAttentionSpec spec, int batch, int keys, Floor& floor) {
  const int64_t slots = int64_t{batch} * keys;
  std::vector<int> pages(rotation_count(slots * token_bytes(*spec.cache)) * slots / kLatentPage);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(1));
  spec.max_tokens = spec.max_batch = batch;
  spec.max_context = keys;
  spec.page_size = kLatentPage;
  return time_latent_case(stream, spec,
                          random_latents(stream, *spec.cache, std::ssize(pages) * kLatentPage),
                          pages, floor,
                          {{"suite", "mla"},
                           {"case", concat(batch, "x", keys / 1024, "k")},
                           {"batch", batch},
                           {"context", keys}});
}

}  // namespace

void run_mla_suite(const Stream& stream, Report& report) {
  report.expect(26);
  Floor floor(stream);
  for (const int64_t heads : {16, 64})
    report.add(time_decode(stream, {.heads = heads, .cache = DType::BF16}, 1, 1024, floor));
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    for (const int64_t heads : {16, 64, 128}) {
      for (const auto& [batch, keys] : {std::pair{1, 8192}, {16, 4096}, {64, 4096}})
        report.add(time_decode(stream, {.heads = heads, .cache = cache}, batch, keys, floor));
    }
  }
  for (const int64_t heads : {16, 128}) {
    for (const auto& [batch, keys] : {std::pair{1, 1024}, {32, 1024}, {64, 4096}}) {
      Row row = time_decode(stream, {.heads = heads, .cache = DType::BF16, .batch_invariant = true},
                            batch, keys, floor);
      row["suite"] = "invariant";
      row["case"] = row["case"].get<std::string>() + " MLA decode";
      row["plain_us"] =
          time_decode(stream, {.heads = heads, .cache = DType::BF16}, batch, keys, floor)["us"];
      report.add(row);
    }
  }
}

void run_sparse_attention_cases(const Stream& stream, Report& report) {
  report.expect(12);
  Floor floor(stream);
  std::mt19937 random(1);
  for (const DType cache : {DType::BF16, DType::U8}) {
    for (const auto& [name, tokens, sequences] : kSparseBatches) {
      const bool decodes = tokens == sequences;
      const int copies = decodes ? rotation_count(tokens * kKeptKeys * token_bytes(cache)) : 1;
      // Copies of a batch of 1 share 64 sequences, of which each keeps only a 16th.
      const int64_t stored = decodes ? 64 : 1;
      std::vector<int> lists;
      for (int64_t token = 0; token < copies * tokens; ++token) {
        // One from each run of keys, so they are in order, as TopKPlan leaves them.
        constexpr int64_t kRun = kSparseContext / kKeptKeys;
        for (int64_t first = 0; first < kSparseContext; first += kRun)
          lists.push_back(
              static_cast<int>(token % stored * kSparseContext + first + random() % kRun));
      }
      const TensorView pool = random_latents(stream, cache, stored * kSparseContext);
      for (const int64_t heads : {64, 128}) {
        report.add(time_latent_case(stream,
                                    {.heads = heads,
                                     .max_tokens = tokens,
                                     .max_context = kKeptKeys,
                                     .page_size = kLatentPage,
                                     .cache = cache,
                                     .sparse = true},
                                    pool, lists, floor,
                                    {{"suite", "sparse"},
                                     {"case", concat("attention ", name)},
                                     {"batch", sequences},
                                     {"context", kSparseContext}}));
      }
    }
  }
}

void run_absorb_suite(const Stream& stream, Report& report) {
  constexpr int64_t kHeads = 128, kHeadDim = 128;
  report.expect(12);
  Floor floor(stream);
  for (const WeightFormat format :
       {WeightFormat::BF16, WeightFormat::FP8Block, WeightFormat::NVFP4}) {
    const MatrixView weight = random_weight(format, kHeads * 2 * kHeadDim, kLatentDim);
    const int64_t bytes = stored_bytes(weight) / 2;
    std::vector<MatrixView> copies(rotation_count(bytes));
    for (MatrixView& copy : copies) copy = upload(stream, weight);
    for (const bool absorbs : {true, false}) {
      const HeadLinearSpec spec{
          format,  kHeads,       absorbs ? kHeadDim : kLatentDim, absorbs ? kLatentDim : kHeadDim,
          absorbs, 2 * kHeadDim, absorbs ? 0 : kHeadDim};
      const HeadLinearPlan plan(stream, spec);
      for (const int64_t tokens : {1, 64}) {
        HeadLinearOperands operands{
            random_activations(stream, spec.dtype, tokens * kHeads, spec.input_dim)
                .reshape({tokens, kHeads, spec.input_dim}),
            {},
            stream.allocate(spec.dtype, {tokens, kHeads, spec.output_dim})};
        const double us = time_us(stream, static_cast<int>(copies.size()), [&](int copy) {
          operands.weight = copies[copy];
          plan.execute(stream, operands);
        });
        check_last_head(stream, spec, operands, weight);
        report.add({{"suite", "absorb"},
                    {"case", absorbs ? "absorb" : "expand"},
                    {"format", name(format)},
                    {"m", tokens},
                    {"heads", kHeads},
                    {"us", us},
                    {"floor_us", floor.read_us(bytes + operands.input.size_bytes() +
                                               operands.output.size_bytes())}});
      }
    }
  }
}

}  // namespace sluice::bench
