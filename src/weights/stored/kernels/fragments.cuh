#pragma once

// A fragment is eight consecutive elements of a row: what a thread loads or stores at once.

#include "device/integers.cuh"

namespace sluice::device {

constexpr int kFragmentSize = 8;

/// The elements of a fragment, packed from the low bits up.
template <int kBits>
// NOLINTNEXTLINE(bugprone-branch-clone): only at 16 bits.
struct alignas(kBits < 16 ? kBits : 16) Fragment {
  uint32_t words[kBits / 4];

  /// Element `index` in the low bits, with its successors above it.
  [[nodiscard]] constexpr uint32_t at(int index) const {
    return words[index * kBits / 32] >> index * kBits % 32;
  }
};

}  // namespace sluice::device
