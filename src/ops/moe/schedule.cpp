#include "ops/moe/schedule.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "ops/moe/kernels/arguments.cuh"

namespace sluice {
namespace {

/// One warp sorts so many slots in about the time of a launch.
constexpr int64_t kMostSlotsInGemms = 1024;
constexpr int64_t kMostTokensInGemms = 128;

/// A GEMM gathers a row again for each tile of channels, so with many tiles, and rows enough to
/// fill them, one copy costs less. Block scales are gathered most slowly. Measured on an H200.
bool gains_from_spreading(const MoeSpec& spec, int64_t tokens) {
  const WeightSpec& weight = spec.gate_up.weight;
  const bool is_quantized = takes_quantized_input(weight);
  const bool converts_rows = weight.act_order || takes_microscaled_input(weight);
  if (converts_rows || weight.k % 16 != 0) return false;
  const int64_t rows = tokens * spec.top_k / spec.gate_up.matrices;
  if (is_quantized && weight.format == WeightFormat::FP8Block)
    return weight.n > 1024 && rows >= 128;
  return weight.n >= 4096 && rows >= (is_quantized || is_plain(weight.format) ? 512 : 64);
}

std::vector<TokenRange> token_ranges(const MoeSpec& spec, const DeviceProperties& device) {
  const bool is_tuned = device.compute_capability == 90 && !spec.portable;
  // A GEMM would search each row for its largest value again in every tile.
  const auto scales_rows = [&](const BankSpec& bank) {
    return quantizes_for(spec, bank) && input_format(bank.weight) == WeightFormat::FP8;
  };
  const int64_t decode = scales_rows(spec.gate_up) || scales_rows(spec.down)
                             ? 1
                             : std::min(kMostTokensInGemms, kMostSlotsInGemms / spec.top_k);
  std::vector<int64_t> ends{1, 4, 16, 64, 256, 512, 1024, 2048, decode, spec.max_tokens};
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), std::ranges::find(ends, spec.max_tokens) + 1), ends.end());
  std::vector<TokenRange> ranges(ends.size());
  std::ranges::transform(ends, ranges.begin(), [&](int64_t end) {
    if (end > decode)
      return TokenRange{end, Bucketing::Ahead, is_tuned && gains_from_spreading(spec, end)};
    return TokenRange{end, end == 1 ? Bucketing::None : Bucketing::InGemms};
  });
  return ranges;
}

BankGemmSpec gemm_spec(const MoeSpec& spec, const TokenRange& range, bool is_first) {
  const BankSpec& bank = is_first ? spec.gate_up : spec.down;
  const WeightSpec& weight = bank.weight;
  const int experts = static_cast<int>(spec.down.matrices);
  // The last range may be very long, and its start matters most.
  const int64_t tokens = std::min<int64_t>(range.most_tokens, 4096);
  const int slots = static_cast<int>(tokens * spec.top_k);
  BankGemmSpec result{.linear = {.weight = weight,
                                 .max_rows = tokens,
                                 .output = is_first ? inner_type(spec) : row_type(spec),
                                 .gate = is_first ? std::optional(spec.gate) : std::nullopt,
                                 .portable = spec.portable,
                                 .batch_invariant = spec.batch_invariant},
                      .load = {experts, 1.0 * slots / experts, false},
                      .gathers = is_first && !range.spreads};
  gemm::GroupedTypes& types = result.types;
  if (range.bucketing == Bucketing::None) result.load = {slots, 1, true};
  if (range.bucketing == Bucketing::InGemms) {
    types.router = concat("BucketedRoutes<", is_first, ">");
    types.headers.emplace_back("ops/moe/kernels/buckets.cuh");
    result.scratch_bytes = device::bucket_scratch_bytes(experts, is_first ? slots : 0);
  }
  if (range.bucketing != Bucketing::Ahead && quantizes_for(spec, bank)) {
    types.inputs = concat("RoundedInputs<", element_type(row_type(spec)), ", StoredFormat{",
                          static_cast<int>(input_format(weight)), "}>");
    types.headers.emplace_back("ops/moe/kernels/rounded_inputs.cuh");
  }
  result.may_quantize_blocks = is_first && range.bucketing == Bucketing::Ahead &&
                               weight.gating != Gating::None && quantizes_for(spec, spec.down) &&
                               spec.down.weight.format == WeightFormat::FP8Block;
  result.has_widened_inputs = weight.activation == DType::E2M1;
  return result;
}

}  // namespace

MoeSchedule::MoeSchedule(const MoeSpec& spec, const DeviceProperties& device)
    : ranges(token_ranges(spec, device)) {
  for (const TokenRange& range : ranges) {
    for (const bool is_first : {true, false}) {
      const BankGemm* like = gemms.size() >= 2 ? &gemms.end()[-2] : nullptr;
      gemms.push_back({gemm_spec(spec, range, is_first), device, like});
    }
  }
}

size_t MoeSchedule::range_of(int64_t tokens) const {
  return std::ranges::lower_bound(ranges, tokens, {}, &TokenRange::most_tokens) - ranges.begin();
}

}  // namespace sluice
