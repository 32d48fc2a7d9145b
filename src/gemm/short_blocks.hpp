#pragma once

#include "gemm/tilings.hpp"

namespace sluice::gemm {

/// SMs get unequal shares of DRAM's bandwidth, so one wave of long blocks waits for its slowest.
/// Tilings with split-K have a block for each tile, which the GPU deals out as others end. Where
/// that is faster, which the cost model cannot see, this returns only those with short blocks.
/// Otherwise it returns them all.
std::vector<device::Tiling> prefer_short_blocks(std::vector<device::Tiling> tilings,
                                                const Problem& problem,
                                                const DeviceProperties& device);

}  // namespace sluice::gemm
