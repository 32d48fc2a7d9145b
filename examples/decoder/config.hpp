#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sluice/sluice.hpp"

namespace decoder {

/// The rotary embedding: each pair of a head's values turns by its position times a frequency.
struct Rotary {
  std::vector<double> frequencies;
  double amplitude = 1;
};

/// Multi-head latent attention (MLA). A head of queries is `plain_dim` values, then `rotary_dim`.
struct LatentConfig {
  int64_t query_rank = 0;  ///< 0 if one projection makes the queries.
  int64_t latent_dim = 0;
  int64_t plain_dim = 0;
  int64_t rotary_dim = 0;
  bool interleaved = true;
  float scale = 0;
};

/// Sparse attention's choice of keys.
struct IndexerConfig {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t top_k = 0;
  bool interleaved = false;
};

struct LayerConfig {
  int64_t kv_heads = 0;
  int64_t window = 0;  ///< The keys that a query sees; 0 for all.
  size_t rotary = 0;   ///< Its place in the config's list.
  bool sinks = false;
  int64_t experts = 0;   ///< 0 for an MLP.
  bool indexes = false;  ///< Otherwise a sparse layer takes the choice of the one before.
};

/// What config.json says, with the defaults of transformers.
struct Config {
  int64_t hidden = 0;
  int64_t query_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  float value_scale = 1;
  float epsilon = 0;
  bool ties_head = false;  ///< The embedding table may serve as the output head.
  bool qkv_bias = false;
  bool output_bias = false;  ///< Of attention.
  bool mlp_bias = false;     ///< Also of the router and the experts.
  bool head_norms = false;
  std::vector<Rotary> rotaries;
  std::vector<LayerConfig> layers;
  std::optional<LatentConfig> latent;
  std::optional<IndexerConfig> indexer;

  // For layers with experts.
  std::string router = "gate";
  sluice::RoutingSpec routing;  ///< All but `experts` and `logits`.
  bool selection_bias = false;
  bool shared_expert = false;
  float routing_scale = 1;
  sluice::Gate expert_gate;
  /// How a stacked bank pairs gates with ups.
  sluice::Gating stacked_gating = sluice::Gating::Halves;
};

/// For the families in families.cpp. Throws std::runtime_error with the cause.
Config parse_config(const std::string& text);

}  // namespace decoder
