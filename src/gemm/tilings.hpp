#pragma once

#include <string>
#include <vector>

#include "gemm/kernels/tiling.cuh"
#include "sluice/runtime/device.hpp"

namespace sluice::gemm {

/// What a tiling is chosen for.
struct Problem {
  int rows;  ///< Grouped: the most in a group.
  int n;
  int chunks;
  device::TileKind tile;
  bool is_f32;  ///< Which tensor cores do not take.
  bool portable;
  device::Feed feed = device::Feed::Dense;
  int scratch_bytes = 0;  ///< Shared memory that the kernel needs beside the tiling's.
  bool may_stage_output = false;
  bool normalizes = false;  ///< Its one row, on Hopper.
};

/// The tilings that fit the device and are worth weighing for so many rows. Never empty.
std::vector<device::Tiling> candidate_tilings(const Problem& problem,
                                              const DeviceProperties& device);

/// Such as "wgmma 64x128, K over 2 blocks".
std::string describe(const device::Tiling& tiling);

}  // namespace sluice::gemm
