#pragma once

// sm_120's block-scaled mma.sync, and its emulation for any GPU. Codes lie as in mma.cuh, over 32
// bytes of K. Lanes 4g and 4g + 1 give the scales of rows g and g + 8 of A, and lane 4g those of
// column g of B.

#include "device/mma.cuh"
#include "device/sync.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device {

#define SLUICE_BLOCK_SCALED_MMA(shape, kind, types, byte)                                \
  asm("mma.sync.aligned." shape ".row.col.kind::" kind ".f32." types                     \
      " {%0, %1, %2, %3},"                                                               \
      " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {%12, 0}, %11, {%12, 0};"     \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), \
        "r"(b_scales), "n"(byte))

/// accum[16x8] += a b in E2M1. Byte i of the scales is the unsigned E4M3 of the ith 16 values.
template <bool kNative>
void nvfp4_mma(float* accum, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
               uint32_t b_scales) {
  if constexpr (kNative) {
    SLUICE_BLOCK_SCALED_MMA("m16n8k64", "mxf4nvf4.block_scale.scale_vec::4X", "e2m1.e2m1.f32.ue4m3",
                            0);
  } else {
    const int lane = lane_index();
    // bf16 holds a code times its scale, and K may come in any order.
    const auto widened = [&](uint32_t codes, uint32_t scales, int holder, int half, int pair) {
      const uint32_t bytes = __shfl_sync(kAllLanes, scales, lane / 4 * 4 + holder);
      const float scale = e4m3_to_float(bytes >> 8 * (2 * half + lane % 4 / 2) & 0x7F);
      return BF16::pair(scale * e2m1_to_float(codes >> 8 * pair),
                        scale * e2m1_to_float(codes >> 8 * pair + 4));
    };
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int half = step / 2, pair = step % 2 * 2;
      const uint32_t wide_a[] = {widened(a[2 * half], a_scales, 0, half, pair),
                                 widened(a[2 * half + 1], a_scales, 1, half, pair),
                                 widened(a[2 * half], a_scales, 0, half, pair + 1),
                                 widened(a[2 * half + 1], a_scales, 1, half, pair + 1)};
      const uint32_t wide_b[] = {widened(b[half], b_scales, 0, half, pair),
                                 widened(b[half], b_scales, 0, half, pair + 1)};
      warp_mma<BF16>(accum, wide_a, wide_b);
    }
  }
}

/// The same in E4M3. Byte kByte of the scales is the E8M0 of all 32 values.
template <bool kNative, int kByte>
void mxfp8_mma(float* accum, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
               uint32_t b_scales) {
  if constexpr (kNative) {
    SLUICE_BLOCK_SCALED_MMA("m16n8k32", "mxf8f6f4.block_scale.scale_vec::1X", "e4m3.e4m3.f32.ue8m0",
                            kByte);
  } else {
    const int lane = lane_index();
    float sums[4] = {};
    warp_mma<WidenedE4M3>(sums, a, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t row = __shfl_sync(kAllLanes, a_scales, lane / 4 * 4 + i / 2);
      const uint32_t column = __shfl_sync(kAllLanes, b_scales, 4 * (lane % 4 * 2 + i % 2));
      accum[i] += double{sums[i]} * e8m0_to_float(row >> 8 * kByte & 255) *
                  e8m0_to_float(column >> 8 * kByte & 255);
    }
  }
}

#undef SLUICE_BLOCK_SCALED_MMA

}  // namespace sluice::device
