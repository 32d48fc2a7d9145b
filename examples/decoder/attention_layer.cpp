// Grouped-query attention over a paged cache, with its projections.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

namespace {

int64_t rotary_dim(const sluice::AttentionOperands& operands) {
  return operands.cos_sin.is_set() ? operands.cos_sin.shape[1] : 0;
}

}  // namespace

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
  sluice::AttentionOperands operands{.query = queries_and_gates.slice(2, 0, own.head_dim),
                                     .key = states_[layer].keys,
                                     .value = states_[layer].values,
                                     .output = mixed.reshape({rows, heads, own.value_dim}),
                                     .query_starts = starts_,
                                     .page_table = page_table_,
                                     .key_lengths = lengths_,
                                     .sinks = weights.sinks,
                                     .scale = config_.logit_scale,
                                     .max_query_length = longest_query,
                                     .query_norm = weights.query_norm,
                                     .key_norm = weights.key_norm,
                                     .epsilon = config_.epsilon};
  if (own.rotary) {
    operands.positions = top(positions_, rows);
    operands.cos_sin = rotary_tables_[*own.rotary];
  }
  if (own.shares_cache) {
    operands.query = prepare_queries(spec, operands);
    operands.positions = operands.cos_sin = operands.query_norm = operands.key_norm = {};
  } else {
    const int64_t first_key = heads * query_width;
    const int64_t first_value = first_key + (own.keys_are_values ? 0 : own.kv_heads * own.head_dim);
    spec.append = {.rotary_dim = rotary_dim(operands), .normalizes_values = config_.value_norm};
    operands.new_key = heads_of(qkv, first_key, own.kv_heads, own.head_dim);
    operands.new_value = heads_of(qkv, first_value, own.kv_heads, own.value_dim);
    operands.slots = top(slots_, rows);
  }
  if (config_.output_gate) {
    spec.gate = sluice::OutputGate::Sigmoid;
    operands.gate = queries_and_gates.slice(2, own.head_dim, query_width);
  }
  attentions_.get(stream_, spec).execute(stream_, operands);
  return mixed;
}

TensorView Decoder::prepare_queries(const sluice::AttentionSpec& spec,
                                    const sluice::AttentionOperands& operands) {
  const TensorView& query = operands.query;
  const int64_t rows = query.shape[0];
  TensorView prepared =
      scratch("queries", query.dtype, rows, spec.query_heads * spec.head_dim).reshape(query.shape);
  // The queries stand in for keys and values, which are stored nowhere.
  const TensorView unused = query.slice(1, 0, spec.kv_heads);
  cache_writes_
      .get(stream_, {.query_heads = spec.query_heads,
                     .kv_heads = spec.kv_heads,
                     .head_dim = spec.head_dim,
                     .dtype = query.dtype,
                     .rotary_dim = rotary_dim(operands),
                     .value_dim = spec.value_dim})
      .execute(stream_, {.query = query,
                         .key = unused,
                         .value = unused,
                         .query_output = prepared,
                         .key_cache = operands.key,
                         .value_cache = operands.value,
                         .slots = top(no_slots_, rows),
                         .positions = operands.positions,
                         .cos_sin = operands.cos_sin,
                         .query_norm = operands.query_norm,
                         .epsilon = operands.epsilon});
  return prepared;
}

}  // namespace decoder
