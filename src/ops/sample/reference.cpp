#include "ops/sample/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "sluice/formats/numbers.hpp"

namespace sluice {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The least logit that top-k and top-p keep.
double least_kept(std::vector<double> logits, const device::SampleRule& rule) {
  std::ranges::sort(logits, std::greater());
  if (rule.top_k > 0 && rule.top_k < std::ssize(logits)) {
    std::erase_if(logits, [least = logits[rule.top_k - 1]](double logit) { return logit < least; });
  }
  if (rule.top_p >= 1) return logits.back();

  const auto weight = [&](double logit) {
    return std::exp((logit - logits.front()) / rule.safe_temperature());
  };
  double total = 0;
  for (const double logit : logits) total += weight(logit);
  double mass = 0;
  for (const double logit : logits) {
    mass += weight(logit);
    if (mass >= rule.top_p * total) return logit;
  }
  return logits.back();
}

int choose(const std::vector<double>& logits, const device::SampleRule& rule) {
  const auto largest = std::ranges::max_element(logits);
  auto winner = static_cast<int>(largest - logits.begin());
  if (rule.is_greedy() || !std::isfinite(*largest)) return winner;

  const double least = least_kept(logits, rule);
  const device::TokenNoise noise(rule.seed);
  double best = -kInfinity;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < least) continue;
    const double time = -std::log1p(-(noise.bits(token) + 0.5) * 0x1p-32);
    const double score = (logits[token] - *largest) / rule.safe_temperature() - std::log(time);
    if (score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

void sample_reference(const device::SampleArguments& arguments, DType logits, int row) {
  std::vector<double> values(arguments.vocabulary);
  decode(logits, arguments.logits + row * arguments.pitch, values);
  std::ranges::replace_if(
      values, [](double value) { return std::isnan(value); }, -kInfinity);
  const device::SampleRule rule(arguments, row);
  arguments.tokens[row] = choose(values, rule);
  if (values[arguments.tokens[row]] == -kInfinity || rule.has_nan()) {
    report(arguments.status, device::Fault::NoDistribution);
  }
  if (rule.has_seed) arguments.seeds[row] = device::TokenNoise::next_seed(rule.seed);
}

}  // namespace sluice
