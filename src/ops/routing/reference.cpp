#include "ops/routing/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "formats/host_matrix.hpp"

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

}  // namespace sluice
