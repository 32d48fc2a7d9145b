#pragma once

#include "gemm/kernels/warp_place.cuh"

namespace sluice::device {

/// Adds one chunk's accumulators of a tile to the running ones.
template <bool kGated, Tiling kTiling, int kAccums>
__forceinline__ void promote(float (&accum)[kAccums], const float (&fresh)[kAccums],
                             const auto& pipeline, WarpPlace<kTiling> place, int chunk, int tile) {
  const auto scales = [](uint32_t address) {
    return kTiling.tile.has_block_scales ? *shared_pointer<float2>(address) : float2{1, 1};
  };
  const int at = place.chunk_in_stage(chunk);
  const float2 channels = scales(pipeline.tile_scales(at, place.tile_in_block(tile)));
#pragma unroll
  for (int i = 0; i < kAccums; ++i) {
    const float2 rows = scales(pipeline.row_scale(at, i / 4 * 8 + lane_index() % 4 * 2));
    const float channel = kGated && i % 4 >= 2 ? channels.y : channels.x;
    accum[i] = fmaf(fresh[i], channel * (i % 2 == 0 ? rows.x : rows.y), accum[i]);
  }
}

/// The same for a W4A8 format, by the scales of the lane's two channels.
template <int kAccums>
__forceinline__ void promote(float (&accum)[kAccums], const float (&fresh)[kAccums],
                             float2 scales) {
#pragma unroll
  for (int i = 0; i < kAccums; ++i)
    accum[i] = fmaf(fresh[i], i % 4 < 2 ? scales.x : scales.y, accum[i]);
}

template <class Format>
float2 late_scales(const typename Format::Share& share, int step) {
  return {Format::late_scale(share, step, 0), Format::late_scale(share, step, 1)};
}

}  // namespace sluice::device
