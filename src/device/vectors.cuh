#pragma once

// Short arrays whose type is known only at a launch. Read by the host and by kernels.

#include "device/integers.cuh"
#ifdef __CUDACC_RTC__
#include "device/floats.cuh"
#endif

namespace sluice::device {

enum class FloatType : uint8_t { BF16, F16, F32 };

/// Indices of 32 or 64 bits, signed or not.
struct Indices {
  static constexpr int kNone = -1;

  const int* words;
  bool wide;

  /// One that 32 bits cannot hold is negative, and not kNone.
  [[nodiscard]] constexpr int operator[](int64_t index) const {
    const int low = words[index << wide];
    const int high = wide ? words[2 * index + 1] : low >> 31;
    return high == low >> 31 ? low : kNone - 1;
  }
};

#ifdef __CUDACC_RTC__
/// Apart from the conversion, so that a load need not be waited for at once.
inline uint32_t load_float_bits(const void* data, FloatType type, int64_t index) {
  return type == FloatType::F32 ? static_cast<const uint32_t*>(data)[index]
                                : static_cast<const uint16_t*>(data)[index];
}

inline float float_from_bits(uint32_t bits, FloatType type) {
  return type == FloatType::F16 ? F16::to_float(bits)
                                : __uint_as_float(type == FloatType::BF16 ? bits << 16 : bits);
}
#endif

}  // namespace sluice::device
