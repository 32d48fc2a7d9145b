#pragma once

// The consumers' loop over K with mma.sync.

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "gemm/kernels/promote.cuh"

namespace sluice::device {

template <class Format, bool kGated, Tiling kTiling, int kTiles, int kAccums>
__forceinline__ void multiply_by_warps(float (&accum)[kTiles][kAccums], auto& pipeline,
                                       WarpPlace<kTiling> place, int stages) {
  constexpr int kGroups = kAccums / 4;
  constexpr bool kScalesAccumulators = kGroups <= 2 && requires {
    requires Format::kScalesAccumulators;
  };
  const int lane = lane_index();
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    pipeline.wait_until_full();
#pragma unroll
    for (int chunk = 0; chunk < kTiling.chunks_per_warp; ++chunk) {
      uint32_t b[kGroups][2 * kStepsPerChunk];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // With fewer than 8 rows the others repeat them, and their accumulators are never stored.
        const uint32_t row = place.first_input_row(chunk) + 8 * group + lane % 8 % kTiling.rows;
        load_matrices(b[group], pipeline.inputs() + swizzled_offset(row, lane / 8));
        load_matrices(b[group] + 4, pipeline.inputs() + swizzled_offset(row, 4 + lane / 8));
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto share = place.template load<typename Format::Share>(pipeline, chunk, tile);
        float fresh[kAccums] = {};
        float* target = kTiling.tile.promotes || kScalesAccumulators ? fresh : accum[tile];
#pragma unroll
        for (int step = 0; step < kStepsPerChunk; ++step) {
          uint32_t a[4];
          if constexpr (kScalesAccumulators) {
            unroll<4>([&](auto pair) { a[pair] = Format::unpack(share, step, pair); });
          } else {
            Format::dequantize(share, step, a);
          }
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            warp_mma<typename Format::Element>(target + 4 * group, a, b[group] + 2 * step);
          }
          if constexpr (kTiling.tile.is_w4a8()) {
            if (step + 1 < kStepsPerChunk && (step + 1) % Format::kPromotedSteps != 0) continue;
            promote(accum[tile], fresh, late_scales<Format>(share, step));
            for (float& sum : fresh) sum = 0;
          }
        }
        if constexpr (kScalesAccumulators) {
          const uint32_t scales = Format::scale_pair(share.scales.words, 0);
          unroll<kAccums>([&](auto i) {
            accum[tile][i] += fresh[i] * Format::Element::to_float(scales >> i / 2 % 2 * 16);
          });
        }
        if constexpr (kTiling.tile.promotes && !kTiling.tile.is_w4a8()) {
          promote<kGated>(accum[tile], fresh, pipeline, place, chunk, tile);
        }
      }
    }
    // In place of the loaders' fence of gemm.cuh, since a group's loaders have copies in flight.
    if constexpr (kTiling.engine == Engine::Streaming && kTiling.is_grouped()) fence_proxy_async();
    pipeline.release();
    pipeline.advance();
  }
}

}  // namespace sluice::device
