// Grouped-query attention over a paged cache, with its projections.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

void Decoder::run_attention(size_t layer, const TensorView& hidden, int64_t longest_query) {
  const Layer& weights = weights_.layers[layer];
  const auto& own_weights = std::get<GroupedAttention>(weights.attention);
  const LayerState& cache = states_[layer];
  const int64_t rows = hidden.shape[0];
  const int64_t query_heads = config_.query_heads;
  const LayerConfig& own = config_.layers[layer];
  const int64_t kv_heads = own.kv_heads;
  const int64_t head_dim = config_.head_dim;
  const int64_t value_dim = config_.value_dim;

  const TensorView qkv = scratch("qkv", hidden.dtype, rows, own_weights.qkv.weight.spec().n);
  project(own_weights.qkv, weights.attention_norm, hidden, qkv);
  const TensorView slots = top(slots_, rows);
  const TensorView positions = top(positions_, rows);
  const TensorView query = heads_of(qkv, 0, query_heads, head_dim);
  const TensorView key = heads_of(qkv, query_heads * head_dim, kv_heads, head_dim);
  const TensorView value = heads_of(qkv, (query_heads + kv_heads) * head_dim, kv_heads, value_dim);
  const TensorView& cos_sin = rotary_tables_[own.rotary];
  cache_writes_
      .get(stream_, {.query_heads = query_heads,
                     .kv_heads = kv_heads,
                     .head_dim = head_dim,
                     .dtype = hidden.dtype,
                     .rotary_dim = cos_sin.shape[1],
                     .value_dim = value_dim})
      .execute(stream_, {.query = query,
                         .key = key,
                         .value = value,
                         .key_cache = cache.keys,
                         .value_cache = cache.values,
                         .slots = slots,
                         .positions = positions,
                         .cos_sin = cos_sin,
                         .query_norm = own_weights.query_norm,
                         .key_norm = own_weights.key_norm,
                         .epsilon = config_.epsilon});

  const TensorView mixed = scratch("mixed", hidden.dtype, rows, query_heads * value_dim);
  attentions_
      .get(stream_, {.query_heads = query_heads,
                     .kv_heads = kv_heads,
                     .head_dim = head_dim,
                     .max_tokens = max_rows_,
                     .max_batch = limits_.batch,
                     .max_context = limits_.context,
                     .page_size = kPageSize,
                     .dtype = hidden.dtype,
                     .window = own.window,
                     .value_dim = value_dim})
      .execute(stream_, {.query = query,
                         .key = cache.keys,
                         .value = cache.values,
                         .output = mixed.reshape({rows, query_heads, value_dim}),
                         .query_starts = starts_,
                         .page_table = page_table_,
                         .key_lengths = lengths_,
                         .sinks = own_weights.sinks,
                         .value_scale = config_.value_scale,
                         .max_query_length = longest_query});
  add_linear(weights.attention_output, mixed, hidden);
}

}  // namespace decoder
