#pragma once

// What the threads of a whole block work out together.

#include "device/warp.cuh"

namespace sluice::device {

/// The sum of all threads' values, in all of them. Synchronise the block between calls.
template <int kMostThreads>
float block_sum(float value) {
  constexpr int kWarps = kMostThreads / kWarpSize;
  __shared__ float by_warp[kWarps];
  value = sum_over_lanes<kWarpSize>(value);
  if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp * kWarpSize < blockDim.x) sum += by_warp[warp];
  }
  return sum;
}

}  // namespace sluice::device
