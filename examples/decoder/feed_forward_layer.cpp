// An MLP, a mixture of experts, or the two side by side.

#include <utility>

#include "decoder.hpp"

namespace decoder {

using sluice::DType;
using sluice::TensorView;

void Decoder::run_feed_forward(size_t layer, const FeedForward& weights, const TensorView& hidden,
                               float scale) {
  if (const auto* mlp = std::get_if<Mlp>(&weights.core)) {
    add_linear(mlp->down, run_gate_up(*mlp, weights.norm, hidden), hidden, weights.post_norm,
               scale);
  } else if (const auto* experts = std::get_if<Experts>(&weights.core)) {
    run_experts(layer, *experts, weights.norm, hidden);
  } else {
    const auto& both = std::get<ExpertsBesideMlp>(weights.core);
    const TensorView branch = rows_like("branch", hidden);
    const TensorView sum = rows_like("branches", hidden);
    multiply(both.mlp.down, run_gate_up(both.mlp, weights.norm, hidden), branch);
    normalize(both.mlp_post_norm, branch, sum);
    const TensorView input = rows_like("normalized", hidden);
    normalize(both.experts_norm, hidden, input);
    sluice::MoeOperands operands = route(layer, both.experts, both.router_norm, hidden, {});
    operands.input = input;
    operands.output = branch;
    mix(both.experts, operands);
    add_normalized(both.experts_post_norm, branch, sum);
    add_normalized(weights.post_norm, sum, hidden, scale);
  }
}

TensorView Decoder::run_gate_up(const Mlp& mlp, const TensorView& norm, const TensorView& input) {
  TensorView inner = scratch("inner", input.dtype, input.shape[0], mlp.down.weight.spec().k);
  project(mlp.gate_up, norm, input, inner);
  return inner;
}

void Decoder::run_experts(size_t layer, const Experts& experts, const TensorView& norm,
                          const TensorView& hidden) {
  const TensorView input = rows_like("normalized", hidden);
  sluice::MoeOperands operands = route(layer, experts, norm, hidden, input);
  // The weighted sum takes in the shared expert, unless it is of latent rows.
  if (experts.shared && !experts.to_latent) {
    operands.shared_gate = experts.shared_gate;
    operands.shared_output = rows_like("branch", hidden);
    run_linear(experts.shared->down, {.input = run_gate_up(*experts.shared, {}, input),
                                      .output = operands.shared_output});
  }
  if (experts.to_latent && experts.from_latent) {
    const int64_t width = experts.to_latent->weight.spec().n;
    operands.input = operands.output =
        scratch("expert latent", hidden.dtype, hidden.shape[0], width);
    multiply(*experts.to_latent, input, operands.input);
    mix(experts, operands);
    add_linear(*experts.from_latent, operands.output, hidden);
    if (experts.shared)
      add_linear(experts.shared->down, run_gate_up(*experts.shared, {}, input), hidden);
  } else {
    operands.input = input;
    operands.residual = on_first_rank(hidden);
    operands.output = hidden;
    mix(experts, operands);
  }
}

sluice::RoutingSpec Decoder::routing_of(const Experts& experts) const {
  sluice::RoutingSpec routing = config_.routing;
  routing.shared_experts = experts.shared_in_banks;
  routing.gates_shared = experts.shared_in_banks > 0 && config_.gates_shared_expert;
  routing.experts = experts.router.weight.spec().n - routing.gates_shared;
  routing.logits = DType::F32;
  return routing;
}

sluice::MoeOperands Decoder::route(size_t layer, const Experts& experts, const TensorView& norm,
                                   const TensorView& hidden, const TensorView& normalized) {
  const int64_t rows = hidden.shape[0];
  const int64_t slots = config_.routing.top_k + experts.shared_in_banks;
  const TensorView scores = scratch("scores", DType::F32, rows, experts.router.weight.spec().n);
  project(experts.router, norm, hidden, scores, normalized);
  TensorView& routes = states_[layer].expert_ids;
  if (!routes.is_set()) routes = stream_.allocate(DType::I32, {max_rows_, slots});
  sluice::MoeOperands operands{.ids = top(routes, rows),
                               .gate_up = experts.gate_up,
                               .down = experts.down,
                               .down_alphas = experts.scales,
                               .gate_up_bias = experts.gate_up_bias,
                               .down_bias = experts.down_bias};
  if (!experts.own_ids.is_set()) {
    operands.router_logits = scores;
    operands.selection_bias = experts.selection_bias;
    operands.routing_scale = config_.routing_scale;
    return operands;
  }
  // A rank has only some experts, so the ids must be mapped between routing and mixing.
  const TensorView ids = std::exchange(operands.ids, scratch("own ids", DType::I32, rows, slots));
  operands.weights = scratch("shares", DType::F32, rows, slots);
  routings_.get(stream_, routing_of(experts))
      .execute(stream_, {.logits = scores,
                         .selection_bias = experts.selection_bias,
                         .ids = ids,
                         .weights = operands.weights,
                         .scale = config_.routing_scale});
  selects_.get(stream_, {.dtype = DType::I32})
      .execute(stream_, {.input = experts.own_ids,
                         .indices = ids.reshape({ids.size()}),
                         .output = operands.ids.reshape({ids.size()})});
  return operands;
}

void Decoder::mix(const Experts& experts, const sluice::MoeOperands& operands) {
  sluice::MoeSpec spec{.gate_up = operands.gate_up.spec(),
                       .down = operands.down.spec(),
                       .top_k = operands.ids.shape[1],
                       .max_tokens = max_rows_,
                       .gate = config_.gate,
                       .shared_expert = operands.shared_output.is_set(),
                       .batch_invariant = limits_.batch_invariant};
  if (operands.router_logits.is_set()) spec.routing = routing_of(experts);
  mixtures_.get(stream_, spec).execute(stream_, operands);
  sum_over_ranks(operands.output);
}

}  // namespace decoder
