#pragma once

// Element types. Two 16-bit values travel as one word, the first in its low half.

#include "device/integers.cuh"

namespace sluice::device {

inline float minus_infinity() { return __uint_as_float(0xFF800000); }

/// Subnormal results become zero.
inline float fast_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

/// Bits that order as the numbers do, with one zero. Not for NaN.
inline uint32_t ordered(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0));
  return bits ^ (bits >> 31 | 0x80000000);
}

/// What the two 16-bit types do alike.
#define SLUICE_HALF_MEMBERS(type)                                                    \
  using Storage = uint16_t;                                                          \
  static uint16_t from_float(float value) { return pair(value, 0); }                 \
  static uint32_t pair(float first, float second) {                                  \
    uint32_t word;                                                                   \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first)); \
    return word;                                                                     \
  }                                                                                  \
  static uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {                 \
    asm("fma.rn." type "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));             \
    return c;                                                                        \
  }

struct BF16 {
  SLUICE_HALF_MEMBERS("bf16")
  static constexpr bool kIsBF16 = true;

  static float to_float(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

  static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product;
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#endif
    return product;
  }
};

struct F16 {
  SLUICE_HALF_MEMBERS("f16")
  static constexpr bool kIsBF16 = false;

  static float to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
  }
};
#undef SLUICE_HALF_MEMBERS

struct E4M3 {
  using Storage = uint8_t;

  /// Bytes 0 and 2 of a word, or 1 and 3, as f16.
  static uint32_t widen(uint32_t word, bool odd) {
    const uint32_t high = odd ? word : word << 8;
    const uint32_t magnitudes = high >> 1 & 0x3F803F80;
    const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
    return F16::multiply((high & 0x80008000) | magnitudes | nans, 0x5C005C00);  // By 2^8.
  }
};

struct F32 {
  using Storage = float;

  static float to_float(float value) { return value; }
  static float from_float(float value) { return value; }
  static float2 pair(float first, float second) { return {first, second}; }
};

/// One half of a word in both halves. The assembler folds this into the instruction that uses it.
inline uint32_t broadcast_half(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}

}  // namespace sluice::device
