#pragma once

#include <variant>

#include "config.hpp"

namespace decoder {

// All on the device. A view that is not set is a tensor that the model does not have.

struct Linear {
  sluice::PackedWeight weight;
  sluice::TensorView bias{};
};

struct Mlp {
  Linear gate_up;
  Linear down;
};

struct Experts {
  Linear router;
  sluice::PackedBank gate_up;
  sluice::PackedBank down;
  sluice::TensorView gate_up_bias{};
  sluice::TensorView down_bias{};
  sluice::TensorView selection_bias{};  ///< f32.
  std::optional<Mlp> shared{};
};

struct GroupedAttention {
  Linear qkv;
  sluice::TensorView query_norm{};
  sluice::TensorView key_norm{};
  sluice::TensorView sinks{};
};

struct Indexer {
  Linear query;
  Linear key_and_weights;
  sluice::TensorView key_norm;
  sluice::TensorView key_bias;
};

struct LatentAttention {
  Linear down;  ///< To the queries or their latent, and then to the cache's token.
  sluice::TensorView latent_norm;
  sluice::MatrixView up;  ///< kv_b_proj, as it is stored.
  sluice::TensorView query_norm{};
  std::optional<Linear> query_up{};
  std::optional<Indexer> indexer{};
};

struct Layer {
  sluice::TensorView attention_norm;
  std::variant<GroupedAttention, LatentAttention> attention;
  Linear attention_output;
  sluice::TensorView feed_forward_norm;
  std::variant<Mlp, Experts> feed_forward;
};

struct Weights {
  sluice::DType dtype;  ///< Of the activations, and by default of the vectors here.
  sluice::MatrixView embedding;
  std::vector<Layer> layers;
  sluice::TensorView final_norm;
  Linear head;
};

/// The values, rounded to the type.
sluice::TensorView to_device(const sluice::Stream& stream, std::span<const double> values,
                             sluice::DType dtype, const sluice::Dims& shape);

/// Quantised layers stay in their format, and multiply 16-bit activations.
Weights load_weights(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                     const Config& config);

/// The same with only one layer of each kind, which is all that plans depend on. It takes the other
/// layers out of the config.
Weights load_distinct_layers(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                             Config& config);

}  // namespace decoder
