#pragma once

#include <span>
#include <string_view>

#include "examples/decoder/weights.hpp"

namespace sluice::bench {

enum class Family : uint8_t {
  Llama,
  Qwen3,     ///< With norms of Q and K.
  GptOss,    ///< With biases, sinks, a window in every other layer, and only its experts quantised.
  Qwen35,    ///< Three layers in four are gated delta nets. The fourth is Qwen3's, with a gate.
  DeepSeek,  ///< With MLA, two shared experts, and an MLP in the first layer.
};

/// The published sizes of a model.
struct ModelShape {
  std::string_view name;
  Family family;
  int64_t layers;
  int64_t hidden;
  int64_t query_heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t inner;  ///< Of the MLP, or of one expert.
  int64_t vocabulary;
  int64_t experts = 0;
  int64_t top_k = 0;
};

std::span<const ModelShape> model_shapes();

struct RandomModel {
  decoder::Config config;
  decoder::Weights weights;
  /// As their formats store them: all weights that every step reads, and one expert of one layer.
  int64_t shared_bytes = 0;
  int64_t expert_bytes = 0;
  /// The weights that each token is multiplied by, short of the output head.
  int64_t active_weights = 0;
};

/// The embedding, the routers and the output head are bf16.
RandomModel random_model(const Stream& stream, const ModelShape& shape, WeightFormat format);

}  // namespace sluice::bench
