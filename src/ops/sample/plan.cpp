#include "plan/plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "ops/sample/kernels/arguments.cuh"
#include "runtime/vectors.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/ops/sample.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/kernels/fragments.cuh"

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

/// Writes one row's token and moves its seed on, by sorting and in fp64.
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

}  // namespace

template <>
struct Op<SampleSpec> : OpOf<SamplePlan> {
  static constexpr const char* kName = "SamplePlan";

  static void check(const Spec& spec) {
    require_count("vocabulary", spec.vocabulary, 22);
    require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"logits", spec.logits}, {"vocabulary", spec.vocabulary}, {"rows", size_up_to(65535)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("logits", o.logits, "logits[rows, vocabulary]",
              "Up to 65,535 rows, which are faster on 16-byte boundaries. A NaN counts as "
              "-infinity, which is never drawn. A row with nothing else is a fault."),
        writes("seeds", o.seeds, "u64 or i64[rows] | none",
               "Each row's generator, which starts from any number and moves on in every call. "
               "Left out, every row is greedy, and the next three are left out too."),
        reads("temperature", o.temperature, "f32[rows] | none",
              "By default 1. A row is greedy unless it is positive."),
        reads("top_k", o.top_k, "index[rows] | none",
              "Keeps the tokens that fewer than so many exceed. 0 or less keeps all, and 1 is "
              "greedy."),
        reads("top_p", o.top_p, "f32[rows] | none",
              "Of those, keeps the tokens that less than this share of their probability exceeds. "
              "1 keeps all, and a row is greedy unless it is positive."),
        writes("tokens", o.tokens, "index[rows]", "")};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.seeds.is_set() || !(o.temperature.is_set() || o.top_k.is_set() || o.top_p.is_set()),
            "seeds: expected u64 or i64", o.tokens.shape, ", got none");
  }

  static device::SampleArguments arguments(const Operands& o, device::FaultRecord* faults) {
    return {.logits = static_cast<const uint8_t*>(o.logits.data),
            .seeds = static_cast<uint64_t*>(o.seeds.data),
            .temperature = static_cast<const float*>(o.temperature.data),
            .top_k = static_cast<const int*>(o.top_k.data),
            .top_p = static_cast<const float*>(o.top_p.data),
            .tokens = static_cast<int*>(o.tokens.data),
            .status = faults,
            .pitch = pitch_of(o.logits, 0),
            .vocabulary = static_cast<int>(o.logits.shape[1])};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    for (int row = 0; row < o.logits.shape[0]; ++row)
      sample_reference(arguments(o, faults), spec.logits, row);
  }

  Op(const Spec& spec, KernelList& kernels) {
    const int key_bits = spec.logits == DType::F16 ? 24 : bit_width(spec.logits);
    kernel = kernels.add(
        entry_kernel("sample", "ops/sample/kernels/sample.cuh", "SampleArguments", "kSampleThreads",
                     concat("sample<", element_type(spec.logits), ", ", key_bits, ">(arguments)")));
  }

  /// As many as have work, while all rows still run at once. More than one needs clusters.
  static int blocks_per_row(const Dims& logits, const DeviceProperties& device) {
    if (device.compute_capability < 90) return 1;
    const int64_t with_work = ceil_div(logits[1], device::kSampleThreads * device::kFragmentSize);
    // A cluster lies within one GPC, so large ones leave some SMs unused.
    const int64_t idle = device.multiprocessors / logits[0];
    const int64_t fitting = idle > 2 ? idle * 7 / 8 : idle;
    return std::bit_floor<uint32_t>(
        std::clamp<int64_t>(std::min(with_work, fitting), 1, device::kMostBlocksPerRow));
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const int blocks = blocks_per_row(o.logits.shape, launches.device());
    launches.add(kernel, pdl_launch({blocks, o.logits.shape[0]}, device::kSampleThreads, 0, blocks),
                 arguments(o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<SampleSpec, SampleOperands>;

}  // namespace sluice
