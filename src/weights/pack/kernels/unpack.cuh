#pragma once

// From packed tiles back to a checkpoint's codes. It needs nothing more of a format: place_code
// shows where each bit went, and a recoder's code() is its own inverse.

#include "weights/formats/tile.cuh"
#include "weights/pack/kernels/channel.cuh"

namespace sluice::device {

/// A warp takes a channel.
template <class Format>
void unpack_plain(const PackArguments& arguments) {
  const PackedMatrix& packed = arguments.packed;
  const int index = blockIdx.x * kTileChannels + warp_index();
  const Channel channel(arguments, index);
  constexpr int kBytes = sizeof(typename Format::Element::Storage);
  for (int k = lane_index(); channel.has(k); k += kWarpSize) {
    uint32_t code = 0;
    memcpy(&code, packed.data + index * packed.plain_pitch() + int64_t{k} * kBytes, kBytes);
    channel.store(k, code);
  }
}

/// The inverse of place_code. With constant places it folds to a few shifts.
template <class Format>
__forceinline__ uint32_t placed_code(const typename Format::Share& share, int step, int pair,
                                     int half) {
  constexpr int kBits = LaneValues<Format>::kCodeBits;
  uint32_t code = 0;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    typename Format::Share probe = {};
    Format::place_code(probe, step, pair, half, 1 << bit);
#pragma unroll
    for (int word = 0; word < Format::Share::kCodeWords; ++word)
      code |= ((probe.code_word(word) & share.code_word(word)) != 0) << bit;
  }
  return code;
}

/// A block takes 16 channels, and its warps take turns along K.
template <class Format>
void unpack_quantized(const PackArguments& arguments) {
  using Share = typename Format::Share;
  using Values = LaneValues<Format>;
  constexpr int kBatch = 16;  // Codes that are indexed at run time lie in local memory.
  static_assert(Values::kCount % kBatch == 0);
  const PackedMatrix& packed = arguments.packed;
  const int lane = lane_index();
  for (int chunk = warp_index(); chunk < packed.chunks; chunk += kTileChannels) {
    const Share share =
        Share::load(packed.data + packed.tile_index(blockIdx.x, chunk) * Share::kTileBytes, lane);
#pragma unroll
    for (int first = 0; first < Values::kCount; first += kBatch) {
      uint8_t codes[2][kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          codes[odd][i - first] =
              placed_code<Format>(share, Values::step(i), Values::pair(i, odd), Values::within(i));
        }
      }
#pragma unroll 1
      for (int odd = 0; odd < 2; ++odd) {
        Channel channel(arguments, blockIdx.x * kTileChannels + lane / 4 * 2 + odd);
        const typename Format::Recoder recoder{channel};
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i) {
          const int k = chunk * Values::kChunk + Values::column(first + i, lane);
          channel.stand_in(codes[odd][i]);
          if (channel.has(k)) channel.store(k, recoder.code(k));
        }
      }
    }
  }
}

}  // namespace sluice::device
