#include "plan/plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/routing/kernels/arguments.cuh"
#include "runtime/vectors.hpp"
#include "sluice/ops/routing.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {
namespace {

using Values = std::vector<double>;

/// Indices from the largest value down, with NaN last.
std::vector<int> ranking(std::span<const double> values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) {
    return values[a] > values[b] || (std::isnan(values[b]) && !std::isnan(values[a]));
  });
  return order;
}

void normalize(Values& values) {
  const double sum = std::accumulate(values.begin(), values.end(), 0.0);
  for (double& value : values) value = sum == 0 ? 0 : value / sum;
}

void softmax(Values& values) {
  const double top = values[ranking(values)[0]];
  for (double& value : values) value = std::exp(value - top);
  normalize(values);
}

/// Relative to the largest that was chosen, so that scores too small for fp64 keep their ratios.
void renormalize(Scoring scoring, const Values& logits, std::span<const int> chosen,
                 Values& scores) {
  double most = std::numeric_limits<double>::lowest();
  for (const int expert : chosen) most = std::fmax(most, logits[expert]);
  for (size_t i = 0; i < chosen.size(); ++i) {
    const double logit = logits[chosen[i]];
    if (std::isnan(scores[i])) continue;
    scores[i] = scoring == Scoring::Sigmoid ? std::exp(std::min(logit, 0.0) - std::min(most, 0.0)) /
                                                  (1 + std::exp(-std::abs(logit)))
                                            : std::exp(logit - most);
  }
  normalize(scores);
}

std::vector<int> choose(const RoutingSpec& spec, std::span<const double> keys) {
  const int64_t size = spec.experts / spec.groups;
  Values group_keys(spec.groups);
  for (int64_t group = 0; group < spec.groups; ++group) {
    const std::span members = keys.subspan(group * size, size);
    const std::vector<int> order = ranking(members);
    const bool adds_two = spec.scoring == Scoring::Sigmoid && size > 1;
    group_keys[group] = members[order[0]] + (adds_two ? members[order[1]] : 0);
  }
  std::vector<int> kept = ranking(group_keys);
  kept.resize(spec.top_groups);
  std::vector<int> chosen = ranking(keys);
  std::erase_if(chosen, [&](int expert) { return std::ranges::count(kept, expert / size) == 0; });
  chosen.resize(spec.top_k);
  return chosen;
}

/// In fp64. The operands are on the host, and have been checked.
void routing_reference(const RoutingSpec& spec, const RoutingOperands& operands) {
  const auto& [all_logits, selection_bias, ids, all_weights, scale] = operands;
  Values bias(spec.experts);
  if (selection_bias.is_set()) decode(selection_bias.dtype, selection_bias.data, bias);
  for (int64_t token = 0; token < all_logits.shape[0]; ++token) {
    Values keys(spec.experts);
    decode(spec.logits, row_start(all_logits, token), keys);
    const Values logits = keys;
    Values scores = keys;
    if (spec.scoring == Scoring::SoftmaxThenTopK) softmax(scores);
    if (spec.scoring == Scoring::Sigmoid) {
      for (double& score : scores) score = 1 / (1 + std::exp(-score));
    }
    if (selection_bias.is_set() ||
        (spec.scoring == Scoring::Sigmoid && spec.top_groups < spec.groups)) {
      std::ranges::transform(scores, bias, keys.begin(), std::plus());
    }

    const std::vector<int> chosen = choose(spec, keys);
    Values weights(spec.top_k);
    std::ranges::transform(chosen, weights.begin(), [&](int expert) { return scores[expert]; });
    if (spec.scoring == Scoring::TopKThenSoftmax) softmax(weights);
    if (spec.renormalize && spec.scoring != Scoring::TopKThenSoftmax) {
      renormalize(spec.scoring, logits, chosen, weights);
    }
    for (double& weight : weights) weight *= scale;
    std::ranges::copy(chosen, static_cast<int*>(ids.data) + token * spec.top_k);
    encode(DType::F32, weights, static_cast<float*>(all_weights.data) + token * spec.top_k);
  }
}

}  // namespace

template <>
struct Op<RoutingSpec> : OpOf<RoutingPlan> {
  static constexpr const char* kName = "RoutingPlan";

  static void check(const Spec& spec) {
    require_range("experts", spec.experts, 1, 1024);
    require(spec.scoring <= Scoring::Sigmoid, "scoring: expected a Scoring, got the value ",
            static_cast<int>(spec.scoring));
    require(spec.groups >= 1 && spec.groups <= 32 && spec.experts % spec.groups == 0,
            "groups: expected 1 to 32 that divide ", spec.experts, " experts, got ", spec.groups);
    require_range("top_groups", spec.top_groups, 1, spec.groups);
    require_range("top_k", spec.top_k, 1,
                  std::min<int64_t>(spec.experts / spec.groups * spec.top_groups, 32));
    require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"logits", spec.logits},
            {"experts", spec.experts},
            {"top_k", spec.top_k},
            {"tokens", size_up_to(1 << 25)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("logits", o.logits, "logits[tokens, experts]", "Up to 2^25 tokens."),
            reads("selection_bias", o.selection_bias, "float[experts] | none",
                  "Added to the scores for choosing. It is no part of the weights."),
            writes("ids", o.ids, "index[tokens, top_k]", "The best first.").contiguous(),
            writes("weights", o.weights, "f32[tokens, top_k]", "").contiguous(),
            scalar("scale", o.scale, "Multiplies the weights, last.")};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    routing_reference(spec, o);
  }

  Op(const Spec& spec, KernelList& kernels) {
    static_assert(static_cast<int>(device::Scoring::Sigmoid) == static_cast<int>(Scoring::Sigmoid));
    kernel = kernels.add(entry_kernel(
        "route", "ops/routing/kernels/route.cuh", "RoutingArguments", "kRoutingWarps * kWarpSize",
        concat("route<RoutingRule{", spec.experts, ", ", spec.top_k, ", ", spec.groups, ", ",
               spec.top_groups, ", Scoring(", static_cast<int>(spec.scoring), "), ",
               spec.renormalize, "}, ", element_type(spec.logits), ">(arguments)")));
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const device::RoutingArguments arguments{.logits = o.logits.data,
                                             .selection_bias = o.selection_bias.data,
                                             .ids = static_cast<int*>(o.ids.data),
                                             .weights = static_cast<float*>(o.weights.data),
                                             .logit_stride = o.logits.strides[0],
                                             .tokens = static_cast<int>(o.logits.shape[0]),
                                             .scale = o.scale,
                                             .bias_type = float_type(o.selection_bias.dtype)};
    const int64_t blocks = ceil_div(arguments.tokens, device::kRoutingWarps);
    launches.add(kernel, pdl_launch({blocks}, device::kRoutingWarps * device::kWarpSize),
                 arguments);
  }

  KernelId kernel;
};

template class Plan<RoutingSpec, RoutingOperands>;

}  // namespace sluice
