#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gemm/kernels/tiling.cuh"
#include "sluice/runtime/device.hpp"

namespace sluice::gemm {

/// The GEMM that a tiling is chosen for.
struct Problem {
  int rows;  ///< Grouped: the most in a group.
  int n;
  int chunks;  ///< K, in packed tiles.
  device::TileKind tile;
  bool is_f32;  ///< Runs without tensor cores, which have no fp32.
  bool portable;
  device::Feed feed = device::Feed::Dense;
  int scratch_bytes = 0;  ///< Shared memory that the kernel needs beside the tiling's.
  bool may_stage_output = false;
  bool normalizes = false;  ///< The kernel applies an RMS norm to its few rows. Hopper only.
  /// Only tilings whose bits follow from their SumOrder. Those of a grouped GEMM do not split K.
  bool batch_invariant = false;
  device::BlockScaledMma block_scaled = device::BlockScaledMma::None;  ///< Only if portable.
  bool has_f32_output = false;
  bool needs_one_wave = false;  ///< It is offered more widths, so that one fills the SMs.
};

/// The tilings that fit the device and are worth ranking for this problem. Never empty.
std::vector<device::Tiling> candidate_tilings(const Problem& problem,
                                              const DeviceProperties& device);

/// A grouped tiling whose gate also writes blockwise FP8, if this one can be made so.
std::optional<device::Tiling> with_block_fp8_output(device::Tiling tiling,
                                                    const DeviceProperties& device);

/// Such as "wgmma 64x128, K over 2 blocks", which is split-K over a cluster.
std::string describe(const device::Tiling& tiling);

}  // namespace sluice::gemm
