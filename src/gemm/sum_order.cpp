#include "gemm/sum_order.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "gemm/cost_model.hpp"

namespace sluice::gemm {
namespace {

constexpr int kReferenceSms = 132;
/// Its tiles serve any number of rows.
constexpr int kShortTile = 8;

/// Row counts, and how much a relative loss at each matters. Decoding matters most.
constexpr std::pair<int, double> kRowWeights[] = {{1, 0.4}, {32, 0.35}, {256, 0.1}, {4096, 0.15}};

/// With fewer ways to split K, shorter tiles may be what fills the GPU.
std::vector<device::Tiling> with_shorter_tiles(Problem problem, const DeviceProperties& device) {
  std::vector<device::Tiling> all = candidate_tilings(problem, device);
  if (problem.normalizes) return all;
  const int rows = problem.rows;
  for (const int fewer : {rows / 2, rows / 4, kShortTile}) {
    if (fewer < kShortTile || fewer == problem.rows) continue;
    problem.rows = fewer;
    std::ranges::copy(candidate_tilings(problem, device), std::back_inserter(all));
  }
  return all;
}

}  // namespace

SumOrder::SumOrder(const device::Tiling& tiling, int chunks)
    : warps(tiling.warps_k), turn(warps > 1 ? tiling.chunks_per_warp : 0) {
  // As in DenseScheduler.
  const int stages = device::divide_up(chunks, tiling.chunks());
  for (int rank = 1; rank < tiling.cluster; ++rank)
    cuts.push_back(stages * rank / tiling.cluster * tiling.chunks());
}

SumOrder choose_sum_order(Problem problem, DeviceProperties device) {
  device.multiprocessors = kReferenceSms;
  std::map<SumOrder, double> costs;
  problem.rows = kShortTile;
  for (const device::Tiling& tiling : candidate_tilings(problem, device))
    costs.try_emplace({tiling, problem.chunks});
  for (const auto& [rows, weight] : kRowWeights) {
    problem.rows = rows;
    std::map<SumOrder, double> times;
    for (const device::Tiling& tiling : with_shorter_tiles(problem, device)) {
      const double time = estimate_time(tiling, problem, device);
      double& least = times.try_emplace({tiling, problem.chunks}, time).first->second;
      least = std::min(least, time);
    }
    for (auto& [order, cost] : costs) cost += weight * std::log(times.at(order));
  }
  return std::ranges::min_element(costs, {}, [](const auto& each) { return each.second; })->first;
}

std::vector<device::Tiling> tilings_in_order(const SumOrder& order, const Problem& problem,
                                             const DeviceProperties& device) {
  std::vector<device::Tiling> tilings = with_shorter_tiles(problem, device);
  std::erase_if(tilings, [&](const device::Tiling& tiling) {
    return SumOrder(tiling, problem.chunks) != order;
  });
  return tilings;
}

}  // namespace sluice::gemm
