#pragma once

// From a checkpoint's layout to packed tiles. A block takes 16 channels: first a warp surveys each,
// then the warps take turns along K.

#include "weights/formats/recoding.cuh"
#include "weights/formats/tile.cuh"

namespace sluice::device {

struct Survey {
  int top;
  bool has_nan;
  bool is_wide;
};

/// By a whole warp.
template <class Format>
Survey survey_channel(const Channel& channel) {
  constexpr int kBlock = Format::kScaleBlock;
  const typename Format::Recoder recoder{channel};
  bool has_nan = false;
  int top = -kWide;
  int bottom = kWide;
  for (int k = lane_index() * kBlock; channel.has(k); k += kWarpSize * kBlock) {
    const BlockSurvey block = recoder.inspect(k);
    has_nan |= block.has_nan;
    if (block.matters && !block.has_nan) {
      top = max(top, block.exponent);
      bottom = min(bottom, block.exponent);
    }
  }
  top = __reduce_max_sync(kAllLanes, top);
  bottom = __reduce_min_sync(kAllLanes, bottom);
  Survey survey{top == -kWide ? 0 : top, __any_sync(kAllLanes, has_nan) != 0};
  if constexpr (Format::kHasWideChannels) {
    const float factor = recoder.factor(survey.top);
    const bool fits = (factor >= 0x1p-126f && isfinite(factor)) || recoder.global == 0;
    survey.is_wide = top != -kWide && (top - bottom > recoder.kWidestSpread || !fits);
  }
  return survey;
}

template <class Format>
void pack_tile(const PackArguments& arguments, int chunk, const int* tops) {
  constexpr int kBlock = Format::kScaleBlock;
  using Values = LaneValues<Format>;
  constexpr int kWords = Values::kCount / 4;
  const int lane = lane_index();
  typename Format::Share share = {};
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int within = lane / 4 * 2 + odd;
    const Channel channel(arguments, blockIdx.x * kTileChannels + within);
    const typename Format::Recoder recoder{channel};
    const int first = chunk * Values::kChunk;
    // A byte for each code. They shift through, since an array with a loop's index would be memory.
    uint32_t codes[kWords] = {};
#pragma unroll 1  // Unrolled, reading any layout would take seconds to compile.
    for (int i = 0; i < Values::kCount; ++i) {
      const uint32_t code = recoder.code(first + Values::column(i, lane));
#pragma unroll
      for (int word = 0; word < kWords; ++word)
        codes[word] = __funnelshift_r(codes[word], word + 1 < kWords ? codes[word + 1] : code, 8);
    }
#pragma unroll
    for (int i = 0; i < Values::kCount; ++i) {
      Format::place_code(share, Values::step(i), Values::pair(i, odd), Values::within(i),
                         codes[i / 4] >> i % 4 * 8 & 0xFF);
    }
#pragma unroll
    for (int block = 0; block < Values::kChunk / kBlock; ++block) {
      Format::place_scale(share.scales.words, block, odd,
                          recoder.scale(first + block * kBlock, tops[within]));
    }
  }
  const PackedMatrix& packed = arguments.packed;
  share.store(packed.data + packed.tile_index(blockIdx.x, chunk) * share.kTileBytes, lane);
}

template <class Format>
void pack_quantized(const PackArguments& arguments) {
  __shared__ bool wide[kTileChannels];
  __shared__ int tops[kTileChannels];
  const PackedMatrix& packed = arguments.packed;
  const int warp = warp_index();
  const int index = blockIdx.x * kTileChannels + warp;
  const Channel channel(arguments, index);
  const Survey survey = survey_channel<Format>(channel);
  if (lane_index() == 0) wide[warp] = survey.is_wide;
  __syncthreads();

  if (lane_index() == 0) {
    // A gate cannot be finished without its partner, so channels are wide in pairs.
    const bool is_wide = wide[warp] || wide[warp ^ 1];
    tops[warp] = is_wide ? kWide : survey.top;
    const float factor = typename Format::Recoder{channel}.factor(tops[warp]);
    const uint32_t bits = survey.has_nan || isnan(factor) ? 0x7FC00000 : __float_as_uint(factor);
    if (channel.has(0)) packed.factors[index] = __uint_as_float(bits | uint32_t{is_wide} << 31);
    if (is_wide && warp % 2 == 0) {
      const int earlier = atomicAdd(packed.wide, 1);
      if (packed.matrices == 0) packed.wide[1 + earlier] = index;
    }
  }
  __syncthreads();
  for (int chunk = warp; chunk < packed.chunks; chunk += kTileChannels) {
    pack_tile<Format>(arguments, chunk, tops);
  }
}

}  // namespace sluice::device
