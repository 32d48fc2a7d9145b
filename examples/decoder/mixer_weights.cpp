// Reads a layer's first half: attention, MLA or a recurrence.

#include "reader.hpp"
#include "shares.hpp"

namespace decoder {
namespace {

using sluice::DType;
using sluice::TensorView;

/// The cache write takes no offset, so any is added here, in f32.
TensorView read_head_norm(Reader& reader, const std::string& name, int64_t head_dim) {
  const Config& config = reader.config();
  if (!config.head_norms) return {};
  std::vector<double> weights = reader.values(name, head_dim);
  for (double& weight : weights) weight += config.norm_offset;
  const DType dtype = config.norm_offset == 0 ? reader.dtype() : DType::F32;
  return to_device(reader.stream(), weights, dtype, {head_dim});
}

GroupedAttention read_grouped_attention(Reader& reader, const std::string& attention,
                                        const LayerConfig& own) {
  const Config& config = reader.config();
  Names projections;
  Ranges rows;
  const auto add = [&](const char* name, int64_t heads, int64_t width) {
    reader.require_rows(projections.emplace_back(attention + name), heads * width);
    rows.push_back(rows_of_heads(heads, width, reader.shard()));
  };
  add("q_proj", config.query_heads, own.head_dim * (config.output_gate ? 2 : 1));
  if (!own.shares_cache) add("k_proj", own.kv_heads, own.head_dim);
  if (!own.shares_cache && !own.keys_are_values) add("v_proj", own.kv_heads, own.value_dim);

  GroupedAttention weights{reader.linear(projections, config.qkv_bias, sluice::Gating::None, rows),
                           read_head_norm(reader, attention + "q_norm.weight", own.head_dim)};
  if (own.shares_cache) {
    for (const char* name : {"k_proj.", "v_proj.", "k_norm."}) reader.pass_over(attention + name);
  } else {
    weights.key_norm = read_head_norm(reader, attention + "k_norm.weight", own.head_dim);
  }
  if (own.sinks) {
    weights.sinks = reader.tensor(
        reader.first_stored({attention + "sinks", attention + "attention_sink_bias"}));
    const auto [begin, end] = rows_of_heads(config.query_heads, 1, reader.shard());
    if (reader.shard().ranks > 1) weights.sinks = weights.sinks.slice(0, begin, end);
  }
  return weights;
}

Indexer read_indexer(Reader& reader, const std::string& prefix, const IndexerConfig& sizes,
                     int64_t rank) {
  reader.require_rows(prefix + "wq_b", sizes.heads * sizes.head_dim, rank);
  reader.require_rows(prefix + "wk", sizes.head_dim);
  reader.require_rows(prefix + "weights_proj", sizes.heads);
  return {reader.linear({prefix + "wq_b"}), reader.linear({prefix + "wk", prefix + "weights_proj"}),
          reader.tensor(prefix + "k_norm.weight", DType::F32),
          reader.tensor(prefix + "k_norm.bias", DType::F32)};
}

LatentAttention read_latent_attention(Reader& reader, const std::string& attention,
                                      const LayerConfig& own) {
  const Config& config = reader.config();
  const LatentConfig& sizes = config.latent;
  const int64_t rank = sizes.query_rank;
  const int64_t queries = config.query_heads * (sizes.plain_dim + sizes.rotary_dim);
  const std::string query = attention + (rank > 0 ? "q_a_proj" : "q_proj");
  reader.require_rows(query, rank > 0 ? rank : queries);
  reader.require_rows(attention + "kv_a_proj_with_mqa", sizes.latent_dim + sizes.rotary_dim);
  reader.require_rows(attention + "kv_b_proj",
                      config.query_heads * (sizes.plain_dim + sizes.value_dim), sizes.latent_dim);
  const Ranges own_queries{
      rows_of_heads(config.query_heads, sizes.plain_dim + sizes.rotary_dim, reader.shard())};
  const sluice::MatrixView up = reader.rows_of(
      attention + "kv_b_proj",
      rows_of_heads(config.query_heads, sizes.plain_dim + sizes.value_dim, reader.shard()));
  LatentAttention weights{reader.linear({query, attention + "kv_a_proj_with_mqa"}, config.qkv_bias,
                                        sluice::Gating::None, rank > 0 ? Ranges{} : own_queries),
                          reader.tensor(attention + "kv_a_layernorm.weight"),
                          sluice::upload(reader.stream(), up)};
  if (rank == 0) return weights;
  reader.require_rows(attention + "q_b_proj", queries, rank);
  weights.query_norm = reader.tensor(attention + "q_a_layernorm.weight");
  weights.query_up =
      reader.linear({attention + "q_b_proj"}, false, sluice::Gating::None, own_queries);
  if (config.indexer && own.indexes)
    weights.indexer = read_indexer(reader, attention + "indexer.", *config.indexer, rank);
  return weights;
}

}  // namespace

Mixer read_mixer(Reader& reader, const std::string& layer, const LayerConfig& own) {
  const Config& config = reader.config();
  const TensorView norm = reader.tensor(layer + config.names.mixer_norm + ".weight");
  if (own.mixing == Mixing::Recurrent) return read_recurrent_mixer(reader, layer, norm);
  const std::string attention = layer + config.names.attention + ".";
  using Core = decltype(Mixer::core);
  const bool is_latent = own.mixing == Mixing::Latent;
  const Core core = is_latent ? Core(read_latent_attention(reader, attention, own))
                              : Core(read_grouped_attention(reader, attention, own));
  const int64_t value_dim = is_latent ? config.latent.value_dim : own.value_dim;
  reader.require_rows(attention + "o_proj", config.hidden, config.query_heads * value_dim);
  Linear output =
      reader.partial_linear(attention + "o_proj", config.output_bias,
                            rows_of_heads(config.query_heads, value_dim, reader.shard()));
  output.alpha = config.value_scale;
  return {norm, core, output,
          config.sandwich_norms ? reader.tensor(layer + "post_attention_layernorm.weight")
                                : TensorView{}};
}

}  // namespace decoder
