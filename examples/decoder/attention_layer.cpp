// Grouped-query attention over a paged cache, with its projections.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

TensorView Decoder::run_attention(size_t layer, const Mixer& mixer, const TensorView& hidden,
                                  int64_t longest_query) {
  const auto& weights = std::get<GroupedAttention>(mixer.core);
  const LayerConfig& own = config_.layers[layer];
  const int64_t rows = hidden.shape[0];
  const int64_t heads = config_.query_heads;
  const int64_t query_width = (config_.output_gate ? 2 : 1) * own.head_dim;

  const TensorView qkv = scratch("qkv", hidden.dtype, rows, weights.qkv.weight.spec().n);
  project(weights.qkv, mixer.norm, hidden, qkv);
  const TensorView queries_and_gates = heads_of(qkv, 0, heads, query_width);
  const TensorView query = write_cache(layer, weights, queries_and_gates.slice(2, 0, own.head_dim),
                                       qkv.slice(1, heads * query_width, qkv.shape[1]));

  TensorView mixed = scratch("mixed", hidden.dtype, rows, heads * own.value_dim);
  sluice::AttentionSpec spec{.query_heads = heads,
                             .kv_heads = own.kv_heads,
                             .head_dim = own.head_dim,
                             .max_tokens = max_rows_,
                             .max_batch = limits_.batch,
                             .max_context = limits_.context,
                             .page_size = kPageSize,
                             .dtype = hidden.dtype,
                             .window = own.window,
                             .value_dim = own.value_dim,
                             .batch_invariant = limits_.batch_invariant};
  sluice::AttentionOperands operands{.query = query,
                                     .key = states_[layer].keys,
                                     .value = states_[layer].values,
                                     .output = mixed.reshape({rows, heads, own.value_dim}),
                                     .query_starts = starts_,
                                     .page_table = page_table_,
                                     .key_lengths = lengths_,
                                     .sinks = weights.sinks,
                                     .scale = config_.logit_scale,
                                     .value_scale = config_.value_scale,
                                     .max_query_length = longest_query};
  if (config_.output_gate) {
    spec.gate = sluice::OutputGate::Sigmoid;
    operands.gate = queries_and_gates.slice(2, own.head_dim, query_width);
  }
  attentions_.get(stream_, spec).execute(stream_, operands);
  return mixed;
}

TensorView Decoder::write_cache(size_t layer, const GroupedAttention& weights,
                                const TensorView& query, const TensorView& keys_and_values) {
  const LayerConfig& own = config_.layers[layer];
  const int64_t rows = query.shape[0];
  sluice::CacheWriteOperands operands{.query = query,
                                      .key_cache = states_[layer].keys,
                                      .value_cache = states_[layer].values,
                                      .slots = top(slots_, rows),
                                      .query_norm = weights.query_norm,
                                      .key_norm = weights.key_norm,
                                      .epsilon = config_.epsilon};
  if (own.shares_cache) {
    // Only the queries need their norm and RoPE. They stand in for keys that are stored nowhere.
    operands.key = operands.value = query.slice(1, 0, own.kv_heads);
    operands.slots = top(no_slots_, rows);
    operands.query_output =
        scratch("queries", query.dtype, rows, query.shape[1] * own.head_dim).reshape(query.shape);
  } else {
    const int64_t first_value = own.keys_are_values ? 0 : own.kv_heads * own.head_dim;
    operands.key = heads_of(keys_and_values, 0, own.kv_heads, own.head_dim);
    operands.value = heads_of(keys_and_values, first_value, own.kv_heads, own.value_dim);
  }
  if (own.rotary) {
    operands.positions = top(positions_, rows);
    operands.cos_sin = rotary_tables_[*own.rotary];
  }
  cache_writes_
      .get(stream_, {.query_heads = config_.query_heads,
                     .kv_heads = own.kv_heads,
                     .head_dim = own.head_dim,
                     .dtype = query.dtype,
                     .rotary_dim = own.rotary ? operands.cos_sin.shape[1] : 0,
                     .value_dim = own.value_dim,
                     .normalizes_values = config_.value_norm})
      .execute(stream_, operands);
  return own.shares_cache ? operands.query_output : query;
}

}  // namespace decoder
