#pragma once

// Read by the host's reference and by kernels.

#include "device/integers.cuh"
#ifndef __CUDACC_RTC__
#include <cmath>
#include <cstring>
#endif

namespace sluice::device {

/// NVFP4's scale for a block of a layer's rows: e4m3's four bits, but with any exponent that bf16
/// has. So it neither saturates nor underflows, whatever the global scale. NaN if there is none.
inline float unbounded_fp4_scale(float largest, float global) {
  const float wanted = fminf(fmaxf(largest / 6 / global, 0x1p-120f), 0x1p120f);
  uint32_t bits = 0;
  memcpy(&bits, &wanted, sizeof(bits));
  bits = (bits + 0x7FFFF + (bits >> 20 & 1)) & ~0xFFFFFU;
  constexpr float kLargestFloat = 0x1.FFFFFEp127f;
  if (largest == 0) bits = 0x3F800000;
  if (!(largest <= kLargestFloat && global > 0 && global <= kLargestFloat)) bits = 0x7FC00000;
  float scale = 0;
  memcpy(&scale, &bits, sizeof(scale));
  return scale;
}

}  // namespace sluice::device
