// Gemma 4 may give each layer an embedding of the token of its own, which the hidden rows gate.
//
// A token's row of "layer inputs" has two slots for each layer: the gate, and then the embedding.
// One gated GEMM can then multiply the two.

#include "decoder.hpp"

namespace decoder {

using sluice::DType;
using sluice::TensorView;

void Decoder::embed_per_layer(const PerLayerEmbedding& weights, const TensorView& hidden) {
  const int64_t rows = hidden.shape[0];
  const int64_t width = config_.per_layer_width;
  const int64_t all = weights.table.k();
  const TensorView embedded = scratch("layer embeddings", hidden.dtype, rows, all);
  const TensorView projected = scratch("layer projections", hidden.dtype, rows, all);
  embeddings_.get(stream_, {.format = weights.table.format, .output = hidden.dtype})
      .execute(stream_, {.table = weights.table, .ids = top(tokens_, rows), .output = embedded});
  multiply(weights.projection, hidden, projected);

  const int64_t layers = all / width;
  const TensorView inputs = scratch("layer inputs", hidden.dtype, rows, 2 * all);
  const TensorView sums = inputs.reshape({rows * layers, 2 * width}).slice(1, width, 2 * width);
  norms_
      .get(stream_, {.k = width,
                     .max_rows = max_rows_ * layers,
                     .dtype = hidden.dtype,
                     .weight = DType::F32,
                     .sandwich = true})
      .execute(stream_, {.input = projected.reshape({rows * layers, width}),
                         .residual = embedded.reshape({rows * layers, width}),
                         .sum = sums,
                         .epsilon = config_.epsilon,
                         .input_weight = weights.norm});
}

void Decoder::add_per_layer_input(size_t layer, const PerLayerEmbedding& shared,
                                  const PerLayerInput& weights, const TensorView& hidden) {
  const int64_t rows = hidden.shape[0];
  const int64_t width = config_.per_layer_width;
  const int64_t first = static_cast<int64_t>(layer) * 2 * width;
  const TensorView slots = scratch("layer inputs", hidden.dtype, rows, 2 * shared.table.k())
                               .slice(1, first, first + 2 * width);
  const TensorView gated = scratch("inner", hidden.dtype, rows, width);
  multiply(weights.gate, hidden, slots.slice(1, 0, width));
  multiply(shared.product, slots, gated);
  add_linear(weights.output, gated, hidden, weights.post_norm, weights_.layers[layer].scalar);
}

}  // namespace decoder
