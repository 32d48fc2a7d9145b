#pragma once

#include <vector>

#include "matmul/kernels/tiling.cuh"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// Serves the row counts above those of the range before it.
struct RowRange {
  int64_t most_rows;
  device::Tiling tiling;
};

/// Ascending ranges that cover 1 to max_rows, for a valid spec.
std::vector<RowRange> choose_schedule(const LinearSpec& spec, const DeviceProperties& device);

}  // namespace sluice
