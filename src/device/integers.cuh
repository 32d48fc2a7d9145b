#pragma once

// For headers that both NVRTC, which has no standard library, and the host compiler read.

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <cstdint>
#endif

namespace sluice::device {

constexpr int kWarpSize = 32;

constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

/// The driver's CUtensorMap.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

}  // namespace sluice::device
