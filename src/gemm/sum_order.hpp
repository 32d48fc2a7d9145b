#pragma once

// Batch invariance. Tensor cores add a step's products to an accumulator in one way, whatever the
// instruction's shape. So two tilings give the same bits if they split K alike.

#include "gemm/tilings.hpp"

namespace sluice::gemm {

/// How a tiling splits K. Each split is summed from its first chunk to its last, then a block's
/// splits in the order of their warps, and then the blocks' sums in the order of their ranks.
struct SumOrder {
  int warps = 1;
  int turn = 0;             ///< Chunks that each of several warps takes at a time.
  std::vector<int> cuts{};  ///< The first chunk of each block of a cluster but the first.

  SumOrder() = default;
  SumOrder(const device::Tiling& tiling, int chunks);

  auto operator<=>(const SumOrder&) const = default;  // NOLINT(modernize-use-nullptr): no pointer.
};

/// The order that serves all row counts best, for a dense, batch-invariant problem. It depends on
/// neither the problem's rows nor the device's number of SMs.
SumOrder choose_sum_order(Problem problem, DeviceProperties device);

/// The candidates that follow an order from choose_sum_order. Empty only if the problem normalises.
std::vector<device::Tiling> tilings_in_order(const SumOrder& order, const Problem& problem,
                                             const DeviceProperties& device);

}  // namespace sluice::gemm
