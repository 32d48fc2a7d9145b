#pragma once

// Activation functions on the fast approximate units.

#include "device/floats.cuh"

namespace sluice::device {

constexpr float kLog2E = 1.44269504F;

inline float sigmoid(float x) {
  float result = 1 + fast_exp2(-kLog2E * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}
inline float silu(float x) { return x * sigmoid(x); }

/// Small results keep their relative accuracy, since they set how long a recurrent state remembers.
inline float softplus(float x) {
  const float small = fast_exp2(-kLog2E * fabsf(x));
  const float series = small * (1 - small * (0.5F - small * (1.0F / 3)));
  float log2 = 1 + small;
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(log2));
  return fmaxf(x, 0) + (small < 1.0F / 32 ? series : log2 * (1 / kLog2E));
}

}  // namespace sluice::device
