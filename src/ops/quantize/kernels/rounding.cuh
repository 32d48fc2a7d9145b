#pragma once

// The arithmetic of docs/quantize.md, with the bits that the host gives.

#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device {

constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr float kLargestE2M1 = 6;
constexpr float kLargestE4M3 = 448;

/// Division by one number, in three operations for each quotient: with a correctly rounded
/// reciprocal, one correction gives the correctly rounded result.
struct Divisor {
  explicit Divisor(float value) : value(value), reciprocal(__frcp_rn(value)) {}

  /// Whether the quotients of values up to this magnitude are exact, as far as they reach a code.
  [[nodiscard]] bool serves(uint32_t largest_bits) const {
    return value >= 0x1p-60f && value <= 0x1p60f && largest_bits <= __float_as_uint(0x1p60f);
  }

  /// The two forms differ only for -0.
  template <bool kKeepsSignOfZero>
  [[nodiscard]] float divide(float x) const {
    const float guess = __fmul_rn(x, reciprocal);
    return kKeepsSignOfZero ? __fmaf_rn(-__fmaf_rn(guess, value, -x), reciprocal, guess)
                            : __fmaf_rn(__fmaf_rn(-guess, value, x), reciprocal, guess);
  }

  float value;
  float reciprocal;
};

/// For GPUs that have no instruction for it.
inline uint32_t e4m3_by_arithmetic(float value) {
  const float magnitude = fminf(fabsf(value), kLargestE4M3);
  // Adding 2^20 times the binade leaves a count of that binade's steps in the low bits.
  const uint32_t binade = max(__float_as_uint(magnitude) >> 23, 127u - 6);
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float((binade + 20) << 23)) & 31;
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
  return isnan(value) ? 0x7F : sign | (binade - (127 - 6)) * 8 + steps;
}

/// Two codes, rounded to nearest and saturated, the first in the low byte.
inline uint32_t e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
#else
  return e4m3_by_arithmetic(first) | e4m3_by_arithmetic(second) << 8;
#endif
}

/// Eight codes, the first in the low nibble.
inline uint32_t e2m1_word(const float* values) {
  // Codes are 0.5 apart up to 2, 1 apart up to 4, then 2 apart, so the code is the least of three
  // lines. Adding 2^23 rounds each to an integer and leaves it in the low bits.
  constexpr float kRound = 0x1p23f;
  constexpr uint32_t kRoundBits = 0x4B000000;
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float m = fabsf(values[i]);
    const uint32_t code =
        min(min(__float_as_uint(fmaf(m, 2, kRound)), __float_as_uint(m + (kRound + 2))),
            min(__float_as_uint(fmaf(m, 0.5f, kRound + 4)), kRoundBits + 7));
    word = __funnelshift_l(__float_as_uint(values[i]), word, 1) * 8 + code;
  }
  return word - kRoundBits * 0x11111111u;
}

inline bool is_usable_scale(float scale) { return scale > 0 && isfinite(scale); }

inline float fp8_scale(float largest, bool power_of_two) {
  if (largest == 0) return 0x1p-23f;
  const float scale = fminf(fmaxf(__fdiv_rn(largest, kLargestE4M3), 0x1p-126f), 0x1p119f);
  return power_of_two ? __uint_as_float(__float_as_uint(scale) + 0x7FFFFF & kInfinityBits) : scale;
}

inline float nvfp4_global_scale(float largest, bool divides) {
  constexpr float kRange = kLargestE4M3 * kLargestE2M1;
  if (largest == 0) return 1;
  largest = fminf(largest, 0x1.FEp127f);
  return divides ? fminf(__fmul_rn(__frcp_rn(largest), kRange), 0x1p126f)
                 : fmaxf(__fdiv_rn(largest, kRange), 0x1p-126f);
}

/// A one-byte scale, and the value that code 1.0 stands for under it: NaN for a NaN scale.
struct BlockScale {
  uint32_t byte;
  float step;
};

inline BlockScale nvfp4_scale(uint32_t largest_bits, float global, bool divides) {
  const float wanted = __fdiv_rn(__uint_as_float(largest_bits), kLargestE2M1);
  uint32_t byte = e4m3_pair(divides ? __fmul_rn(wanted, global) : __fdiv_rn(wanted, global), 0);
  if (byte == 0) byte = 0x20;
  const float scale = e4m3_to_float(byte);
  const float step = divides ? __fdiv_rn(scale, global) : __fmul_rn(scale, global);
  if (largest_bits >= kInfinityBits || !is_usable_scale(step)) return {0x7F, quiet_nan()};
  return {byte, step};
}

/// The codes' largest binade is 2^kTopExponent.
template <int kTopExponent>
BlockScale mx_scale(uint32_t largest_bits) {
  const int exponent = (largest_bits + (1 << 21)) >> 23;
  const uint32_t byte = largest_bits >= kInfinityBits
                            ? 255
                            : min(max(exponent - kTopExponent, 0), 254 - kTopExponent);
  return {byte, e8m0_to_float(byte)};
}

}  // namespace sluice::device
