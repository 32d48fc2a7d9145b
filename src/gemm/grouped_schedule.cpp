#include "gemm/grouped_schedule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace sluice::gemm {

std::vector<GroupHeight> GroupLoad::heights(int most_rows) const {
  if (is_even || mean_rows >= most_rows) {
    return {{static_cast<int>(std::min<double>(mean_rows, most_rows)), 1.0 * groups}};
  }
  // Some two dozen samples of a Poisson distribution.
  const double reach = 3 * std::sqrt(mean_rows) + 2;
  const int step = 1 + 2 * static_cast<int>(reach / 20);
  std::vector<GroupHeight> heights;
  for (int rows = static_cast<int>(std::max(1.0, mean_rows - reach)); rows < mean_rows + reach;
       rows += step) {
    int sign = 0;
    const double log_share = rows * std::log(mean_rows) - mean_rows - lgamma_r(rows + 1, &sign);
    heights.push_back({std::min(rows, most_rows), std::exp(log_share) * step * groups});
  }
  return heights;
}

GroupedSchedule choose_grouped_schedule(const Problem& problem, const GroupLoad& load,
                                        const DeviceProperties& device,
                                        const device::Tiling& known) {
  const std::vector<GroupHeight> heights = load.heights(problem.rows);
  GroupedSchedule best;
  double least = std::numeric_limits<double>::infinity();
  for (const device::Tiling& tiling : candidate_tilings(problem, device)) {
    for (int own_blocks = 1; own_blocks <= tiling.residents; ++own_blocks) {
      const double time = estimate_time(tiling, own_blocks, problem, heights, device) *
                          (tiling == known ? 0.998 : 1);
      if (time >= least) continue;
      least = time;
      best = {tiling, own_blocks};
    }
  }
  double row_tiles = 0;
  for (const auto& [rows, groups] : heights)
    row_tiles += groups * device::divide_up(rows, best.tiling.rows);
  // A block claims a queue of tiles at once, so with few waves the first would take too many.
  best.draws_tickets = row_tiles * device::divide_up(problem.n, best.tiling.channels()) >
                       (best.tiling.queue + 0.5) * best.own_blocks * device.multiprocessors;
  return best;
}

}  // namespace sluice::gemm
