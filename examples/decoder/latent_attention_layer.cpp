// Multi-head latent attention in its absorbed form, over all keys or over those that an indexer
// chose.

#include "decoder.hpp"

namespace decoder {

using sluice::DType;
using sluice::TensorView;

/// Of the norms inside attention, whatever the config says of the others.
constexpr float kInnerEpsilon = 1e-6F;

TensorView Decoder::run_latent_attention(size_t layer, const Mixer& mixer, const TensorView& hidden,
                                         int64_t longest_query) {
  const auto& own = std::get<LatentAttention>(mixer.core);
  const auto [query_rank, latent_dim, plain_dim, rotary_dim, value_dim, interleaved, scale] =
      config_.latent;
  const int64_t rows = hidden.shape[0];
  const int64_t heads = config_.query_heads;
  const int64_t head_dim = plain_dim + rotary_dim;
  const int64_t both_dims = latent_dim + rotary_dim;
  const DType dtype = hidden.dtype;
  const TensorView& cache = states_[layer].keys;

  const int64_t width = own.down.weight.spec().n;
  const TensorView down = scratch("down", dtype, rows, width);
  const TensorView normalized =
      own.indexer ? scratch("normalized", dtype, rows, config_.hidden) : TensorView{};
  project(own.down, mixer.norm, hidden, down, normalized);
  TensorView projected = down;
  const TensorView query_latent =
      own.indexer ? scratch("query latent", dtype, rows, query_rank) : TensorView{};
  if (own.query_up) {
    projected = scratch("queries", dtype, rows, heads * head_dim);
    project(*own.query_up, own.query_norm, down.slice(1, 0, query_rank), projected, query_latent,
            kInnerEpsilon);
  }

  const TensorView absorbed =
      heads_of(scratch("absorbed", dtype, rows, heads * both_dims), 0, heads, both_dims);
  const bool rotates = config_.layers[layer].rotary.has_value();
  // Each head has the rows for its keys in kv_b_proj, and then those for its values.
  const int64_t head_rows = plain_dim + value_dim;
  latent_writes_
      .get(stream_, {.heads = heads,
                     .latent_dim = latent_dim,
                     .rotary_dim = rotary_dim,
                     .dtype = dtype,
                     .rotates = rotates,
                     .interleaved = interleaved,
                     .plain_dim = plain_dim,
                     .format = own.up.format,
                     .head_rows = head_rows})
      .execute(stream_, {.latent = down.slice(1, width - both_dims, width),
                         .query = heads_of(projected, 0, heads, head_dim),
                         .query_output = absorbed,
                         .cache = cache,
                         .slots = top(slots_, rows),
                         .positions = rotates ? top(positions_, rows) : TensorView{},
                         .cos_sin = rotates ? rotary_tables_[0] : TensorView{},
                         .norm = own.latent_norm,
                         .epsilon = kInnerEpsilon,
                         .weight = own.up});

  sluice::LatentAttentionSpec spec{heads,         latent_dim,      rotary_dim, max_rows_,
                                   limits_.batch, limits_.context, kPageSize,  dtype};
  spec.batch_invariant = limits_.batch_invariant;
  const TensorView latents =
      heads_of(scratch("latents", dtype, rows, heads * latent_dim), 0, heads, latent_dim);
  sluice::LatentAttentionOperands operands{
      .query = absorbed, .cache = cache, .output = latents, .scale = scale};
  if (config_.indexer) {
    spec.sparse = true;
    spec.max_context = std::min(config_.indexer->top_k, limits_.context);
    operands.slots = scratch("chosen", DType::I32, rows, spec.max_context);
    if (own.indexer)
      run_indexer(layer, *own.indexer, normalized, query_latent, longest_query, operands.slots);
  } else {
    operands.query_starts = starts_;
    operands.page_table = page_table_;
    operands.key_lengths = lengths_;
    operands.max_query_length = longest_query;
  }
  latent_attentions_.get(stream_, spec).execute(stream_, operands);

  TensorView mixed = scratch("mixed", dtype, rows, heads * value_dim);
  head_linears_
      .get(stream_,
           {own.up.format, heads, latent_dim, value_dim, false, head_rows, plain_dim, dtype})
      .execute(stream_, {latents, own.up, heads_of(mixed, 0, heads, value_dim)});
  return mixed;
}

void Decoder::run_indexer(size_t layer, const Indexer& weights, const TensorView& normalized,
                          const TensorView& query_latent, int64_t longest_query,
                          const TensorView& chosen) {
  const auto [heads, dim, top_k, interleaved] = config_.indexer.value();
  const LayerState& cache = states_[layer];
  const int64_t rows = normalized.shape[0];
  const DType dtype = normalized.dtype;

  const TensorView query = scratch("index queries", dtype, rows, heads * dim);
  const TensorView key_and_weights = scratch("index key", dtype, rows, dim + heads);
  multiply(weights.query, query_latent, query);
  multiply(weights.key_and_weights, normalized, key_and_weights);
  const TensorView codes =
      heads_of(scratch("index codes", DType::E4M3, rows, heads * dim), 0, heads, dim);
  const TensorView head_weights = scratch("index weights", DType::F32, rows, heads);
  indexer_writes_.get(stream_, {heads, dim, rotary_tables_[0].shape[1], dtype, interleaved})
      .execute(stream_, {.key = key_and_weights.slice(1, 0, dim),
                         .query = heads_of(query, 0, heads, dim),
                         .weights = key_and_weights.slice(1, dim, dim + heads),
                         .key_cache = cache.index_keys,
                         .key_scales = cache.index_scales,
                         .query_output = codes,
                         .weights_output = head_weights,
                         .slots = top(slots_, rows),
                         .positions = top(positions_, rows),
                         .cos_sin = rotary_tables_[0],
                         .norm = weights.key_norm,
                         .norm_bias = weights.key_bias,
                         .epsilon = kInnerEpsilon});

  const TensorView scores = scratch("index scores", DType::F32, rows, limits_.context);
  const TensorView lengths = scratch("index lengths", DType::I32, rows, 1).reshape({rows});
  const TensorView sequences = scratch("index sequences", DType::I32, rows, 1).reshape({rows});
  indexer_scores_.get(stream_, {heads, dim, kPageSize})
      .execute(stream_, {.query = codes,
                         .weights = head_weights,
                         .key_cache = cache.index_keys,
                         .key_scales = cache.index_scales,
                         .page_table = page_table_,
                         .key_lengths = lengths_,
                         .query_starts = starts_,
                         .scores = scores,
                         .lengths = lengths,
                         .sequences = sequences,
                         .max_query_length = longest_query});
  top_ks_.get(stream_, {chosen.shape[1], max_rows_, limits_.context, kPageSize})
      .execute(stream_, {scores, lengths, page_table_, sequences, chosen});
}

}  // namespace decoder
