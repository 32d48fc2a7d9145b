#pragma once

#include <vector>

#include "gemm/source.hpp"
#include "gemm/tilings.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// Serves the row counts above those of the range before it.
struct RowRange {
  int64_t most_rows;
  device::Tiling tiling;
};

struct Schedule {
  /// Ascending, and they cover 1 to max_rows.
  std::vector<RowRange> ranges;
  /// More rows than this go to cuBLASLt, unless it cannot do that call.
  int64_t most_own_rows;
};

/// For a valid spec.
Schedule choose_schedule(const LinearSpec& spec, const DeviceProperties& device,
                         device::BlockScaledMma block_scaled = {});

/// Of GEMMs that include their norm, as far as the spec and the device allow: for 1, 2 and 4
/// rows. Each serves up to its tile's rows.
std::vector<device::Tiling> normalizing_tilings(const LinearSpec& spec,
                                                const DeviceProperties& device);

/// With no rows yet.
gemm::Problem problem_of(const LinearSpec& spec, const DeviceProperties& device,
                         device::BlockScaledMma block_scaled = {});

gemm::GemmTypes gemm_types(const LinearSpec& spec);

/// For tests: what a plan's `execute` does on a GPU of so many SMs, had it chosen this tiling. For
/// a spec that normalizes, the tiling does too.
void execute_with_tiling(const Stream& stream, const LinearSpec& spec, const device::Tiling& tiling,
                         int sms, const LinearOperands& operands);

}  // namespace sluice
