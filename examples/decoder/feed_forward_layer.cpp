// A gated MLP, or a mixture of experts.

#include "decoder.hpp"

namespace decoder {

using sluice::DType;
using sluice::TensorView;

void Decoder::run_feed_forward(size_t layer, const TensorView& hidden) {
  const Layer& weights = weights_.layers[layer];
  const int64_t rows = hidden.shape[0];
  if (const auto* mlp = std::get_if<Mlp>(&weights.feed_forward)) {
    const TensorView inner = scratch("inner", hidden.dtype, rows, mlp->down.weight.spec().k);
    project(mlp->gate_up, weights.feed_forward_norm, hidden, inner);
    return add_linear(mlp->down, inner, hidden);
  }

  const auto& experts = std::get<Experts>(weights.feed_forward);
  const int64_t count = experts.down.spec().matrices;
  const TensorView scores = scratch("scores", DType::F32, rows, count);
  const TensorView shares = scratch("shares", DType::F32, rows, config_.routing.top_k);
  const TensorView ids = top(routes(layer), rows);
  const TensorView input = scratch("normalized", hidden.dtype, rows, config_.hidden);
  project(experts.router, weights.feed_forward_norm, hidden, scores, input);
  sluice::RoutingSpec routing = config_.routing;
  routing.experts = count;
  routing.logits = DType::F32;
  routings_.get(stream_, routing)
      .execute(stream_, {.logits = scores,
                         .selection_bias = experts.selection_bias,
                         .ids = ids,
                         .weights = shares,
                         .scale = config_.routing_scale});
  mixtures_
      .get(stream_, {.gate_up = experts.gate_up.spec(),
                     .down = experts.down.spec(),
                     .top_k = config_.routing.top_k,
                     .max_tokens = max_rows_,
                     .gate = config_.expert_gate})
      .execute(stream_, {.input = input,
                         .ids = ids,
                         .weights = shares,
                         .gate_up = experts.gate_up,
                         .down = experts.down,
                         .gate_up_bias = experts.gate_up_bias,
                         .down_bias = experts.down_bias,
                         .residual = hidden,
                         .output = hidden});
  if (const auto& shared = experts.shared) {
    const TensorView inner = scratch("inner", hidden.dtype, rows, shared->down.weight.spec().k);
    multiply(shared->gate_up, input, inner);
    add_linear(shared->down, inner, hidden);
  }
}

}  // namespace decoder
