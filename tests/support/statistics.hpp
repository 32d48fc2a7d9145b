#pragma once

#include <cmath>
#include <numeric>

#include "support/host_tensors.hpp"

namespace sluice::test {

/// Pearson's statistic of tokens against weights, over its value at a chance of about 10^-5.
inline double misfit(const std::vector<int>& tokens, const Values& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  Values counts(weights.size());
  for (const int token : tokens) ++counts.at(token);
  double statistic = 0;
  double freedom = -1;
  for (size_t token = 0; token < weights.size(); ++token) {
    const double expected = weights[token] / total * static_cast<double>(tokens.size());
    if (expected == 0 && counts[token] == 0) continue;
    statistic += std::pow(counts[token] - expected, 2) / expected;
    ++freedom;
  }
  return statistic / (freedom + 4.3 * std::sqrt(2 * freedom) + 12);
}

}  // namespace sluice::test
