#pragma once

// Floats of a byte or less, widened exactly on every card.

#include "device/floats.cuh"

namespace sluice::device {

inline float quiet_nan() { return __uint_as_float(0x7FFFFFFF); }

// Moved to the sign and the lowest exponent bits of an f32, a code is its value times a power of
// two, subnormals included.

/// Of the low nibble.
inline float e2m1_to_float(uint32_t bits) {
  return __uint_as_float(static_cast<int>(bits << 28) >> 6 & 0x81C00000) * 0x1p126f;
}

/// Of the low byte, for cards that have no instruction for it.
inline float e4m3_to_float_by_arithmetic(uint32_t bits) {
  const float value = __uint_as_float(static_cast<int>(bits << 24) >> 4 & 0x87F00000) * 0x1p120f;
  return (bits & 0x7F) == 0x7F ? quiet_nan() : value;
}

/// Of the low two bytes.
inline float2 e4m3_pair_to_float(uint32_t bits) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(bits)));
  return {F16::to_float(halves), F16::to_float(halves >> 16)};
#else
  return {e4m3_to_float_by_arithmetic(bits), e4m3_to_float_by_arithmetic(bits >> 8)};
#endif
}

/// Of the low byte.
inline float e4m3_to_float(uint32_t bits) { return e4m3_pair_to_float(bits).x; }

inline float e8m0_to_float(uint32_t byte) {
  return byte == 255 ? quiet_nan() : __uint_as_float(max(byte << 23, 1u << 22));
}

}  // namespace sluice::device
