#include "ops/routing/router.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "runtime/vectors.hpp"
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

}  // namespace

std::string template_arguments(const RoutingSpec& spec) {
  static_assert(static_cast<int>(device::Scoring::Sigmoid) == static_cast<int>(Scoring::Sigmoid));
  return concat("RoutingRule{", spec.experts, ", ", spec.top_k, ", ", spec.groups, ", ",
                spec.top_groups, ", Scoring(", static_cast<int>(spec.scoring), "), ",
                spec.renormalize, ", ", spec.shared_experts, ", ", spec.gates_shared, "}, ",
                element_type(spec.logits));
}

void Router::check(const RoutingSpec& spec) {
  require_range("experts", spec.experts, 1, 1024);
  require(spec.scoring <= Scoring::Sigmoid, "scoring: expected a Scoring, got the value ",
          static_cast<int>(spec.scoring));
  require(spec.groups >= 1 && spec.groups <= 32 && spec.experts % spec.groups == 0,
          "groups: expected 1 to 32 that divide ", spec.experts, " experts, got ", spec.groups);
  require_range("top_groups", spec.top_groups, 1, spec.groups);
  require_range("top_k", spec.top_k, 1,
                std::min<int64_t>(spec.experts / spec.groups * spec.top_groups, 32));
  require_range("shared_experts", spec.shared_experts, 0, 32 - spec.top_k);
  require(spec.shared_experts > 0 || !spec.gates_shared,
          "shared_experts: expected some with gates_shared, got 0");
  require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
}

void Router::reference(const RoutingSpec& spec, const RoutingOperands& operands) {
  const auto& [all_logits, selection_bias, ids, all_weights, scale] = operands;
  Values bias(spec.experts);
  if (selection_bias.is_set()) decode(selection_bias.dtype, selection_bias.data, bias);
  for (int64_t token = 0; token < all_logits.shape[0]; ++token) {
    Values logits(logit_columns(spec));
    decode(spec.logits, row_start(all_logits, token), logits);
    Values keys(logits.begin(), logits.begin() + spec.experts);
    Values scores = keys;
    if (spec.scoring == Scoring::SoftmaxThenTopK) softmax(scores);
    if (spec.scoring == Scoring::Sigmoid) {
      for (double& score : scores) score = 1 / (1 + std::exp(-score));
    }
    if (selection_bias.is_set() ||
        (spec.scoring == Scoring::Sigmoid && spec.top_groups < spec.groups)) {
      std::ranges::transform(scores, bias, keys.begin(), std::plus());
    }

    std::vector<int> chosen = choose(spec, keys);
    Values weights(spec.top_k);
    std::ranges::transform(chosen, weights.begin(), [&](int expert) { return scores[expert]; });
    if (spec.scoring == Scoring::TopKThenSoftmax) softmax(weights);
    if (spec.renormalize && spec.scoring != Scoring::TopKThenSoftmax) {
      renormalize(spec.scoring, logits, chosen, weights);
    }
    for (double& weight : weights) weight *= scale;
    for (int64_t shared = 0; shared < spec.shared_experts; ++shared) {
      chosen.push_back(static_cast<int>(spec.experts + shared));
      weights.push_back(spec.gates_shared ? 1 / (1 + std::exp(-logits.back())) : 1);
    }
    std::ranges::copy(chosen, static_cast<int*>(ids.data) + token * slots_of(spec));
    encode(DType::F32, weights, static_cast<float*>(all_weights.data) + token * slots_of(spec));
  }
}

device::RoutingArguments Router::arguments(const RoutingOperands& o) {
  return {.logits = o.logits.data,
          .selection_bias = o.selection_bias.data,
          .ids = static_cast<int*>(o.ids.data),
          .weights = static_cast<float*>(o.weights.data),
          .logit_stride = o.logits.strides[0],
          .tokens = static_cast<int>(o.logits.shape[0]),
          .scale = o.scale,
          .bias_type = float_type(o.selection_bias.dtype)};
}

Router::Router(const RoutingSpec& spec, KernelList& kernels)
    : kernel_(kernels.add(entry_kernel(
          "route", "ops/routing/kernels/route.cuh", "RoutingArguments", "kRoutingWarps * kWarpSize",
          concat("route<", template_arguments(spec), ">(arguments)")))) {}

void Router::launch(const RoutingOperands& o, Launches& launches) const {
  const int64_t blocks = ceil_div(o.logits.shape[0], device::kRoutingWarps);
  launches.add(kernel_, pdl_launch({blocks}, device::kRoutingWarps * device::kWarpSize),
               arguments(o));
}

}  // namespace sluice
