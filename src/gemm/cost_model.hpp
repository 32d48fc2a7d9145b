#pragma once

#include "gemm/tilings.hpp"

namespace sluice::gemm {

/// Microseconds that the GEMM should take on Hopper. It serves only to rank tilings.
double estimate_time(const device::Tiling& tiling, const Problem& problem,
                     const DeviceProperties& device);

/// So many groups, on average, have so many rows.
struct GroupHeight {
  int rows;
  double groups;
};

/// The same for a grouped GEMM, with so many of its blocks on an SM.
double estimate_time(const device::Tiling& tiling, int own_blocks, const Problem& problem,
                     const std::vector<GroupHeight>& heights, const DeviceProperties& device);

}  // namespace sluice::gemm
