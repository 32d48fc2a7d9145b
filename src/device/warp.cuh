#pragma once

// What the lanes of a whole warp work out together.

#include "device/sync.cuh"

namespace sluice::device {

/// Of this lane's value and those of the lanes below it.
template <class Value = int>
Value inclusive_sum(decltype(Value()) value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Value below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

/// Over each kLanes consecutive lanes of a whole warp. All of them get the same bits.
template <int kLanes>
float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kLanes, class Value>
Value max_over_lanes(Value value) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

}  // namespace sluice::device
