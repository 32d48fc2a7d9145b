#pragma once

// Floats of a byte or less, widened exactly on every GPU.

#include "device/floats.cuh"

namespace sluice::device {

inline float quiet_nan() { return __uint_as_float(0x7FFFFFFF); }

/// Of the low nibble. Moved to the sign and the lowest exponent bits of an f32, a code is its value
/// times a power of two, subnormals included.
inline float e2m1_to_float(uint32_t bits) {
  return __uint_as_float(static_cast<int>(bits << 28) >> 6 & 0x81C00000) * 0x1p126f;
}

/// Of the low or the high two bytes, as a pair of F16 or BF16.
template <class Element>
uint32_t widen_e4m3_pair(uint32_t bits, bool high) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  uint16_t pairs[2];  // The assembler folds this choice into the conversion, but not a shift.
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(bits));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(high ? pairs[1] : pairs[0]));
#else
  halves = E4M3::widen(__byte_perm(bits, 0, 0x3120), high);
#endif
  if constexpr (!Element::kIsBF16) return halves;
  return __byte_perm(__float_as_uint(F16::to_float(halves)),
                     __float_as_uint(F16::to_float(halves >> 16)), 0x7632);
}

/// Eight codes.
template <class Element>
uint4 widen_e4m3_words(uint32_t first, uint32_t second) {
  return {widen_e4m3_pair<Element>(first, false), widen_e4m3_pair<Element>(first, true),
          widen_e4m3_pair<Element>(second, false), widen_e4m3_pair<Element>(second, true)};
}

/// Of the low two bytes.
inline float2 e4m3_pair_to_float(uint32_t bits) {
  const uint32_t halves = widen_e4m3_pair<F16>(bits, false);
  return {F16::to_float(halves), F16::to_float(halves >> 16)};
}

/// Of the low byte.
inline float e4m3_to_float(uint32_t bits) { return e4m3_pair_to_float(bits).x; }

inline float e8m0_to_float(uint32_t byte) {
  return byte == 255 ? quiet_nan() : __uint_as_float(max(byte << 23, 1u << 22));
}

}  // namespace sluice::device
