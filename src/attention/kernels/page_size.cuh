#pragma once

// From a key or a slot to its page, and its place there. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device::attention {

/// Divides by a multiplication. That is exact below 2^31. From there on a page may come out too
/// large, but never too small, so a bad slot stays outside its pool.
struct PageSize {
  uint32_t keys;
  uint32_t reciprocal;
  int shift;

  /// From 1 to 2^30.
  static constexpr PageSize of(int64_t keys) {
    int shift = 31;
    while (int64_t{1} << (shift - 31) < keys) ++shift;
    return {static_cast<uint32_t>(keys),
            static_cast<uint32_t>(((int64_t{1} << shift) + keys - 1) / keys), shift};
  }

  [[nodiscard]] constexpr uint32_t page_of(uint32_t key) const {
    return static_cast<uint32_t>(uint64_t{key} * reciprocal >> shift);
  }
  [[nodiscard]] constexpr int place_of(uint32_t key) const {
    return static_cast<int>(key - page_of(key) * keys);
  }
};

}  // namespace sluice::device::attention
