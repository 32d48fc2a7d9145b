#include "ops/linear/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "matmul/cost_model.hpp"

namespace sluice {
namespace {

/// The tiling with the least geometric mean of time over the range's most rows and their halves.
device::Tiling best_tiling(matmul::Problem problem, int above, const DeviceProperties& device) {
  const int most = problem.rows;
  device::Tiling best;
  double least = std::numeric_limits<double>::infinity();
  for (const device::Tiling& tiling : matmul::candidate_tilings(problem, device)) {
    double cost = 0;
    for (problem.rows = most; problem.rows > above; problem.rows /= 2) {
      cost += std::log(matmul::estimate_time(tiling, problem, device));
    }
    if (cost < least) {
      least = cost;
      best = tiling;
    }
  }
  return best;
}

}  // namespace

std::vector<RowRange> choose_schedule(const LinearSpec& spec, const DeviceProperties& device) {
  matmul::Problem problem{
      .n = static_cast<int>(spec.weight.n),
      .k = static_cast<int>(spec.weight.k),
      .tile_bytes = device::packed_tile_bytes(scale_block(spec.weight.format)),
      .portable = spec.portable || device.compute_capability != 90,
  };
  const std::vector<int> ends =
      problem.portable ? std::vector{8, 16, 32, 256} : std::vector{1, 8, 16, 32, 64, 128, 256, 512};
  std::vector<RowRange> ranges;
  for (size_t index = 0; problem.rows < spec.max_rows; ++index) {
    const int above = problem.rows;
    problem.rows = static_cast<int>(
        index < ends.size() ? std::min<int64_t>(ends[index], spec.max_rows) : spec.max_rows);
    const device::Tiling tiling = best_tiling(problem, above, device);
    if (!ranges.empty() && ranges.back().tiling == tiling) ranges.pop_back();
    ranges.push_back({problem.rows, tiling});
  }
  return ranges;
}

}  // namespace sluice
