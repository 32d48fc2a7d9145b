#pragma once

#include "matmul/tilings.hpp"

namespace sluice::matmul {

/// Microseconds that the product should take on Hopper. It serves only to rank tilings.
double estimate_time(const device::Tiling& tiling, const Problem& problem,
                     const DeviceProperties& device);

}  // namespace sluice::matmul
