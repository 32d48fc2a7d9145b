#pragma once

#include <cstdint>

#include "core/fail.hpp"

namespace sluice {

/// The largest N, K or row count. Kernels count them in 32 bits, with room to round up.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline void require_range(const char* field, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, field, ": expected ", least, " to ", most, ", got ",
          value);
}

/// From 1 to 2^`bits`.
inline void require_count(const char* field, int64_t value, int bits) {
  require(value >= 1 && value <= int64_t{1} << bits, field, ": expected 1 to 2^", bits, ", got ",
          value);
}

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "size ", a, " x ", b, " overflows 64 bits");
  return product;
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  require(!__builtin_add_overflow(a, b, &sum), "size ", a, " + ", b, " overflows 64 bits");
  return sum;
}

}  // namespace sluice
