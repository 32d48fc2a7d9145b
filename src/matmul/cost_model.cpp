#include "matmul/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "matmul/product.hpp"

namespace sluice::matmul {
namespace {

using device::divide_up;
using device::Engine;
using device::Tiling;

constexpr double kCyclesPerMicrosecond = 1780;

/// A cluster stays within one group of multiprocessors, so some of each group are left over.
int usable_multiprocessors(int cluster, const DeviceProperties& device) {
  constexpr int kOf132[] = {0, 132, 132, 117, 120, 110, 102, 105, 120};
  return std::max(device.multiprocessors * kOf132[cluster] / 132, cluster);
}

double step_cycles(const Tiling& tiling) {
  if (tiling.engine != Engine::Warpgroup) return 14 + 11 * divide_up(tiling.rows, 8);
  return std::max(25 + 0.3 * tiling.rows, 5 + 0.525 * tiling.rows);
}

}  // namespace

double estimate_time(const Tiling& tiling, const Problem& problem, const DeviceProperties& device) {
  const int slots = usable_multiprocessors(tiling.cluster, device) / tiling.cluster;
  const device::DenseWork work = dense_work(tiling, problem.rows, problem.n, slots);
  const double rounds = work.whole / slots + divide_up(work.count - work.whole, slots) *
                                                 (work.pieces > 1 ? 1.0 / work.pieces + 0.1 : 1);
  const int chunks = divide_up(problem.k, device::kChunk);
  const int stages = divide_up(chunks, tiling.chunks() * tiling.cluster);
  const double multiply = divide_up(tiling.consumer_warps(), 4) * tiling.tiles_per_warp *
                          tiling.chunks_per_warp * device::kStepsPerChunk * step_cycles(tiling);
  const double stage =
      std::max(multiply + 20, (tiling.input_bytes() + tiling.weight_bytes()) / 43.0);
  const double kilobytes = tiling.rows * tiling.channels() * 4 / 1024.0;
  const double exchange =
      (tiling.cluster > 1 ? 0.45 + 0.042 * kilobytes * (tiling.cluster - 1) / tiling.cluster : 0) +
      (tiling.warps_k > 1 ? 0.1 : 0);
  const double busy = rounds * (stages * stage / kCyclesPerMicrosecond + exchange +
                                0.012 * kilobytes / tiling.cluster);
  const double memory = 1.0 * divide_up(problem.n, 16) * chunks * tiling.tile_bytes / 4.4e6;
  return std::pow(std::pow(busy, 6) + std::pow(memory, 6), 1 / 6.0) +
         (tiling.residents == 2 ? 1.2 : 1.7);
}

}  // namespace sluice::matmul
