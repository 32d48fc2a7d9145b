#include "ops/linear/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "gemm/cost_model.hpp"
#include "gemm/short_blocks.hpp"
#include "gemm/sum_order.hpp"
#include "ops/linear/spec.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

std::optional<gemm::SumOrder> sum_order(const gemm::Problem& problem,
                                        const DeviceProperties& device) {
  if (!problem.batch_invariant) return {};
  return gemm::choose_sum_order(problem, device);
}

std::vector<device::Tiling> allowed_tilings(const std::optional<gemm::SumOrder>& order,
                                            const gemm::Problem& problem,
                                            const DeviceProperties& device) {
  return order
             ? gemm::tilings_in_order(*order, problem, device)
             : gemm::prefer_short_blocks(gemm::candidate_tilings(problem, device), problem, device);
}

/// The tiling with the least geometric mean of time over the range's most rows and their halves.
device::Tiling best_tiling(const std::vector<device::Tiling>& tilings, gemm::Problem problem,
                           int above, const DeviceProperties& device) {
  const int most = problem.rows;
  device::Tiling best;
  double least = std::numeric_limits<double>::infinity();
  for (const device::Tiling& tiling : tilings) {
    double cost = 0;
    for (problem.rows = most; problem.rows > above; problem.rows /= 2) {
      cost += std::log(gemm::estimate_time(tiling, problem, device));
    }
    if (cost < least) {
      least = cost;
      best = tiling;
    }
  }
  return best;
}

/// The last range's tiles are chosen for thousands of rows, and may leave half of the SMs idle at
/// its start. Where that costs much, the start gets ranges of its own.
void refine_last_range(std::vector<RowRange>& ranges, const std::optional<gemm::SumOrder>& order,
                       gemm::Problem problem, const DeviceProperties& device) {
  const RowRange last = ranges.back();
  int above = 512;
  for (const int end : {576, 640, 768}) {
    if (end >= last.most_rows) return;
    problem.rows = end;
    const device::Tiling own =
        best_tiling(allowed_tilings(order, problem, device), problem, above, device);
    const auto ratio = [&](int rows) {
      problem.rows = rows;
      return gemm::estimate_time(own, problem, device) /
             gemm::estimate_time(last.tiling, problem, device);
    };
    if (ratio(above + 1) > 0.9 || ratio(end) > 0.9) return;
    ranges.pop_back();
    if (ranges.back().tiling == own) ranges.pop_back();
    ranges.insert(ranges.end(), {{end, own}, last});
    above = end;
  }
}

/// cuBLASLt has large plain GEMMs at the limit, but only with a linear epilogue.
int64_t most_own_rows(const LinearSpec& spec, const gemm::Problem& problem) {
  if (spec.portable || spec.batch_invariant || !problem.tile.is_plain() || is_nonlinear(spec))
    return spec.max_rows;
  if (problem.is_f32) return 8;
  if (problem.portable) return 16;
  // It would take a K that is no multiple of 8, but with a kernel that is three times as slow.
  if (!problem.tile.promotes) return spec.weight.k % 8 == 0 ? 64 : spec.max_rows;
  if (!problem.tile.has_block_scales) return 128;
  // It is slow where N or K ends inside a block.
  if (spec.weight.n % 128 != 0 || spec.weight.k % 128 != 0) return spec.max_rows;
  // Block scales must be rearranged for it, which a small weight does not repay so soon.
  return spec.weight.n * spec.weight.k < 1 << 25 ? 256 : 128;
}

/// The consumers' registers hold the rows and their weight.
bool can_normalize(const device::Tiling& tiling, int64_t k) {
  constexpr int64_t kMostValuesPerThread = 64;
  return tiling.rows * k <= kMostValuesPerThread * tiling.consumer_threads();
}

}  // namespace

gemm::Problem problem_of(const LinearSpec& spec, const DeviceProperties& device,
                         device::BlockScaledMma block_scaled) {
  const WeightDequantizer dequantizer = dequantizer_of(spec.weight);
  return {.n = static_cast<int>(spec.weight.n),
          .chunks = dequantizer.chunks(spec.weight.k),
          .tile = dequantizer.tile,
          .is_f32 = dequantizer.operand == DType::F32,
          .portable = spec.portable || device.compute_capability != 90 ||
                      block_scaled != device::BlockScaledMma::None,
          .batch_invariant = spec.batch_invariant,
          .block_scaled = block_scaled,
          .has_f32_output = spec.output == DType::F32};
}

Schedule choose_schedule(const LinearSpec& spec, const DeviceProperties& device,
                         device::BlockScaledMma block_scaled) {
  gemm::Problem problem = problem_of(spec, device, block_scaled);
  Schedule schedule{.most_own_rows = std::min(spec.max_rows, most_own_rows(spec, problem))};
  std::vector<int> ends = problem.is_f32 ? std::vector{8}
                          : problem.portable
                              ? std::vector{8, 16, 32, 256}
                              : std::vector{1, 8, 16, 32, 64, 96, 128, 192, 256, 512};
  // cuBLASLt gets only some kinds of FP8 scales, and no contiguous output whose rows are not
  // aligned. Ours then serve at every size.
  const bool may_decline =
      problem.tile.promotes || byte_size(output_type(spec), spec.weight.n) % 16 != 0;
  const int64_t last = may_decline ? spec.max_rows : schedule.most_own_rows;
  std::erase_if(ends, [&](int end) { return end > last || end >= spec.max_rows; });
  ends.push_back(static_cast<int>(spec.max_rows));
  const auto order = sum_order(problem, device);
  std::vector<RowRange>& ranges = schedule.ranges;
  for (const int end : ends) {
    const int above = std::exchange(problem.rows, end);
    const device::Tiling tiling =
        best_tiling(allowed_tilings(order, problem, device), problem, above, device);
    if (!ranges.empty() && ranges.back().tiling == tiling) ranges.pop_back();
    ranges.push_back({end, tiling});
  }
  // Not if the last range has taken in the one before it, whose rows it then serves best.
  const bool starts_at_513 = ranges.size() > 1 && ranges.end()[-2].most_rows == 512;
  if (starts_at_513) refine_last_range(ranges, order, problem, device);
  return schedule;
}

std::vector<device::Tiling> normalizing_tilings(const LinearSpec& spec,
                                                const DeviceProperties& device) {
  constexpr int64_t kMostValues = 8192;
  gemm::Problem problem = problem_of(spec, device);
  const WeightSpec& weight = spec.weight;
  if (problem.portable || weight.act_order || weight.k % 8 != 0) return {};
  const auto order = sum_order(problem, device);
  problem.normalizes = true;
  std::vector<device::Tiling> chosen;
  // Every block normalises every row, so with more values than that a launch of its own is faster.
  const int64_t most_rows = spec.batch_invariant ? 1 : std::min<int64_t>(2 * spec.max_rows - 1, 4);
  for (int rows = 1; rows <= most_rows && rows * weight.k <= kMostValues; rows *= 2) {
    problem.rows = rows;
    std::vector<device::Tiling> tilings = allowed_tilings(order, problem, device);
    std::erase_if(tilings, [&](const auto& tiling) { return !can_normalize(tiling, weight.k); });
    if (tilings.empty()) break;
    chosen.push_back(best_tiling(tilings, problem, rows / 2, device));
  }
  return chosen;
}

gemm::GemmTypes gemm_types(const LinearSpec& spec) {
  const WeightSpec& weight = spec.weight;
  gemm::GemmTypes types{.dequantizer = dequantizer_of(weight),
                        .output = output_type(spec),
                        .batch_invariant = spec.batch_invariant};
  if (spec.soft_cap != 0) {
    types.gate = device::Gate::SoftCap;
  } else if (is_nonlinear(spec)) {
    static_assert(static_cast<int>(device::Gate::ReLU2) ==
                  1 + static_cast<int>(GateFunction::ReLU2));
    types.gate =
        static_cast<device::Gate>(1 + static_cast<int>(spec.gate.value_or(Gate{}).function));
  }
  if (weight.activation == DType::E2M1) types.late_scale = device::LateScale::Global;
  if (weight.activation == DType::E4M3 && input_format(weight) == WeightFormat::FP8)
    types.late_scale = device::LateScale::Rows;
  return types;
}

}  // namespace sluice
