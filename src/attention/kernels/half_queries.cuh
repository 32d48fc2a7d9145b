#pragma once

// Keys widen from e4m3 to f16 in one instruction, and to bf16 in four. So beside an e4m3 cache,
// prefill turns its bf16 queries into f16.

#include "attention/kernels/shared_storage.cuh"
#include "device/mma.cuh"
#include "device/store_matrices.cuh"
#include "device/warp.cuh"

namespace sluice::device::attention {

/// Follows the largest finite values of some pairs of bf16, to move them to the top of f16. All
/// within 2^31 of the largest are then exact.
struct HalfRange {
  /// Each half's exponent plus one, which for an infinity or a NaN wraps to 0.
  uint32_t tops = 0;

  void add(uint32_t pair) { tops = __vmaxu2(tops, (pair & 0x7F807F80) + 0x800080 & 0x7F807F80); }
  [[nodiscard]] uint32_t top() const { return max(tops >> 16, tops & 0xFFFF); }

  /// The biased exponent of the power of two that is taken out.
  static uint32_t exponent_of(uint32_t top) { return max(top >> 7, 28U) - 15; }
  static uint32_t converted(uint32_t pair, uint32_t exponent) {
    const float factor = __uint_as_float(254 - exponent << 23);
    return F16::pair(BF16::to_float(pair) * factor, BF16::to_float(pair >> 16) * factor);
  }
};

/// Rewrites a warp's rows in shared memory. Returns what was taken out of the lane's two.
template <Tiling kTiling>
__forceinline__ float2 make_queries_f16(uint32_t buffer, int first_row) {
  const auto for_each_step = [&](const auto& visit) SLUICE_INLINE {
#pragma unroll 4
    for (int step = 0; step < kTiling.head_dim / 16; ++step) {
      const uint32_t place =
          buffer + SharedMemory<kTiling>::query_offset(first_row + lane_index() % 16,
                                                       2 * step + lane_index() / 16);
      uint32_t words[4];
      load_matrices(words, place);
      visit(place, words);
    }
  };
  HalfRange ranges[2];
  for_each_step([&](uint32_t, const uint32_t* words) {
    unroll<4>([&](auto i) { ranges[i % 2].add(words[i]); });
  });
  const uint32_t exponents[] = {HalfRange::exponent_of(max_over_lanes<4>(ranges[0].top())),
                                HalfRange::exponent_of(max_over_lanes<4>(ranges[1].top()))};
  for_each_step([&](uint32_t place, uint32_t* words) {
    unroll<4>([&](auto i) { words[i] = HalfRange::converted(words[i], exponents[i % 2]); });
    store_matrices(place, words[0], words[1], words[2], words[3]);
  });
  fence_proxy_async();
  return {__uint_as_float(exponents[0] << 23), __uint_as_float(exponents[1] << 23)};
}

}  // namespace sluice::device::attention
