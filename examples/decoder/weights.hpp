#pragma once

#include <variant>

#include "config.hpp"

namespace decoder {

// All on the device. A view that is not set is a tensor that the model does not have.

struct Linear {
  sluice::PackedWeight weight;
  sluice::TensorView bias{};
  std::optional<sluice::Gate> gate{};
  float alpha = 1;
  float soft_cap = 0;
  /// It has one rank's columns, so the ranks' outputs must be summed.
  bool is_partial = false;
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
  sluice::TensorView scales{};          ///< f32: a factor for each expert.
  std::optional<Mlp> shared{};
  sluice::TensorView shared_gate{};
  std::optional<Linear> to_latent{};
  std::optional<Linear> from_latent{};
  /// With several ranks, i32: each expert's place in this rank's banks, or -1.
  sluice::TensorView own_ids{};
  /// In place of `shared`: so many of the banks' last experts. Their gate is the router's last row.
  int64_t shared_in_banks = 0;
};

/// Gemma 4's: two branches, whose outputs are normalised and added.
struct ExpertsBesideMlp {
  Mlp mlp;
  Experts experts;
  sluice::TensorView router_norm;
  sluice::TensorView experts_norm;
  sluice::TensorView mlp_post_norm;
  sluice::TensorView experts_post_norm;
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

/// A gated delta net, KDA or Mamba2.
struct LinearAttention {
  /// Side by side, their outputs are all that the layer takes from the hidden rows.
  std::vector<Linear> inputs;
  /// KDA's decay and output gate have a low rank. These are their second factors.
  std::optional<Linear> decay_up{};
  std::optional<Linear> gate_up{};
  // All f32.
  sluice::TensorView conv_weight{};
  sluice::TensorView conv_bias{};
  sluice::TensorView a_log{};
  sluice::TensorView dt_bias{};
  sluice::TensorView skip{};  ///< Mamba2's D.
  sluice::TensorView norm{};
};

/// A layer's first half.
struct Mixer {
  sluice::TensorView norm;
  std::variant<GroupedAttention, LatentAttention, LinearAttention> core;
  Linear output;
  sluice::TensorView post_norm{};
};

/// Its second half.
struct FeedForward {
  sluice::TensorView norm;
  std::variant<Mlp, Experts, ExpertsBesideMlp> core;
  sluice::TensorView post_norm{};
};

/// How a layer of Gemma 4 takes in its own embedding of the token.
struct PerLayerInput {
  Linear gate;
  Linear output;
  sluice::TensorView post_norm;
};

/// What makes those embeddings, for all layers at once.
struct PerLayerEmbedding {
  sluice::MatrixView table;
  Linear projection;
  sluice::TensorView norm;  ///< f32.
  /// The identity, packed with gating: it multiplies the two halves of a row, gelu(g) * u.
  Linear product;
};

struct Layer {
  std::optional<Mixer> mixer{};
  std::optional<FeedForward> feed_forward{};
  std::optional<PerLayerInput> own_input{};
  float scalar = 1;  ///< Multiplies its output.
};

struct Weights {
  sluice::DType dtype;  ///< Of the activations, and by default of the vectors here.
  sluice::MatrixView embedding;
  std::vector<Layer> layers;
  sluice::TensorView final_norm;
  Linear head;
  std::optional<PerLayerEmbedding> per_layer{};
};

/// The values, rounded to the type.
sluice::TensorView to_device(const sluice::Stream& stream, std::span<const double> values,
                             sluice::DType dtype, const sluice::Dims& shape);

/// Quantised layers stay in their format, and multiply 16-bit activations. The config is that of
/// the whole model.
Weights load_weights(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                     const Config& config, const sluice::Shard& shard = {});

/// The same with only one layer of each kind, which is all that plans depend on. It takes the other
/// layers out of the config.
Weights load_distinct_layers(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                             Config& config);

}  // namespace decoder
