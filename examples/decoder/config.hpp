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
  int64_t value_dim = 0;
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

struct RecurrentConfig {
  sluice::RecurrentSpec spec{};  ///< All but the maxima and the type.
  // Mamba2's.
  bool projection_bias = false;
  bool conv_bias = false;
  float min_step = 0;
  std::optional<float> max_step{};
};

/// What a layer's first half mixes tokens with.
enum class Mixing : uint8_t { None, Attention, Latent, Recurrent };

struct LayerConfig {
  Mixing mixing = Mixing::Attention;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  int64_t window = 0;                ///< The keys that a query sees; 0 for all.
  std::optional<size_t> rotary = 0;  ///< Its place in the config's list.
  bool sinks = false;
  bool keys_are_values = false;  ///< One projection makes both.
  /// It has no keys or values, and reads those of the last layer with the same window.
  bool shares_cache = false;
  bool indexes = false;  ///< Otherwise a sparse layer takes the choice of the one before.
  bool has_feed_forward = true;
  int64_t experts = 0;  ///< 0 for an MLP.
};

/// What a checkpoint calls the parts of a model, where families differ.
struct PartNames {
  std::string embedding = "embed_tokens";
  std::string final_norm = "norm";
  std::string mixer_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string feed_forward_norm = "post_attention_layernorm";
  std::string mlp = "mlp";
  std::string router = "gate";
  std::string shared_expert{};  ///< Empty if there is none.
};

/// What config.json says, with the defaults of transformers.
struct Config {
  int64_t hidden = 0;
  float epsilon = 0;
  float norm_offset = 0;        ///< Added to the weight of each RMS norm that has no gate.
  bool sandwich_norms = false;  ///< Each half of a layer also normalises what it adds.
  bool layer_scalars = false;   ///< Each layer multiplies its output by one.
  double embedding_scale = 1;
  int64_t per_layer_width = 0;  ///< Of the embedding that each layer of Gemma 4 may have.
  bool ties_head = false;       ///< The embedding table may serve as the output head.
  float logit_cap = 0;
  PartNames names{};
  std::vector<LayerConfig> layers{};

  // For layers with attention.
  int64_t query_heads = 0;
  std::optional<float> logit_scale{};  ///< By default 1 / sqrt(head_dim).
  float value_scale = 1;
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;
  bool value_norm = false;
  bool output_gate = false;  ///< Each head of q_proj is a query, and then its output's gate.
  std::vector<Rotary> rotaries{};
  LatentConfig latent{};
  std::optional<IndexerConfig> indexer{};

  // For recurrent layers.
  RecurrentConfig recurrent{};

  // For MLPs and experts.
  sluice::Gate gate{};
  bool mlp_bias = false;
  bool expert_bias = false;       ///< Also of the router.
  sluice::RoutingSpec routing{};  ///< All but `experts` and `logits`.
  bool selection_bias = false;
  float routing_scale = 1;
  bool gates_shared_expert = false;
  bool latent_experts = false;  ///< They work on a projection of the hidden rows.
  bool experts_beside_mlp = false;
  /// How a stacked bank pairs gates with ups.
  sluice::Gating stacked_gating = sluice::Gating::Halves;

  [[nodiscard]] bool has_recurrent_layers() const {
    return std::ranges::count(layers, Mixing::Recurrent, &LayerConfig::mixing) > 0;
  }
};

/// For the families in families.cpp. Throws std::runtime_error with the cause.
Config parse_config(const std::string& text);

}  // namespace decoder
