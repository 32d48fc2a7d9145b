#pragma once

#include <string>
#include <vector>

#include "sluice/sluice.hpp"

namespace decoder {

/// The rotary embedding: each pair of a head's values turns by its position times a frequency.
struct Rotary {
  std::vector<double> frequencies;
  double amplitude = 1;
};

/// What config.json says, with the defaults of transformers.
struct Config {
  int64_t hidden = 0;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float epsilon = 0;
  bool ties_head = false;  ///< The embedding table may serve as the output head.
  bool attention_bias = false;
  bool mlp_bias = false;  ///< Also of the router and the experts.
  bool head_norms = false;
  bool sinks = false;
  Rotary rotary;
  /// For each layer, the keys that a query sees; 0 for all.
  std::vector<int64_t> windows;
  /// For each layer, its experts; 0 for an MLP.
  std::vector<int64_t> experts;

  // For layers with experts.
  std::string router = "gate";
  int64_t top_k = 0;
  sluice::Scoring scoring = sluice::Scoring::SoftmaxThenTopK;
  bool renormalize = false;
  sluice::Gate expert_gate;
  /// How a stacked bank pairs gates with ups.
  sluice::Gating stacked_gating = sluice::Gating::Halves;
};

/// For the families llama, qwen3, qwen3_moe and gpt_oss. Throws std::runtime_error with the cause.
Config parse_config(const std::string& text);

}  // namespace decoder
