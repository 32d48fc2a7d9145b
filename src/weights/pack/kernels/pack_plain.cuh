#pragma once

// Weights that tensor cores take as they are get padding, and their scales go where the GEMM wants.

#include "device/sync.cuh"
#include "weights/pack/kernels/channel.cuh"

namespace sluice::device {

/// A warp takes a channel, and a lane one word of each chunk.
template <class Format>
void pack_plain(const PackArguments& arguments) {
  constexpr int kBits = 8 * sizeof(typename Format::Element::Storage);
  constexpr int kPerWord = 32 / kBits;
  const PackedMatrix& packed = arguments.packed;
  const int lane = lane_index();
  const int index = blockIdx.x * kTileChannels + warp_index();
  const Channel channel(arguments, index);
  if (lane == 0 && channel.has(0)) {
    packed.factors[index] = packed.block_scales != nullptr ? 1 : channel.global();
  }

  auto* row = reinterpret_cast<uint32_t*>(packed.data + index * packed.plain_pitch());
#pragma unroll 4
  for (int chunk = 0; chunk < packed.chunks; ++chunk) {
    const int first = (chunk * kWarpSize + lane) * kPerWord;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) word |= channel.code(first + i) << i * kBits;
    row[chunk * kWarpSize + lane] = word;
    if (packed.block_scales != nullptr && lane == 0 && index % kTileChannels < 2) {
      packed.block_scales[2 * packed.tile_index(blockIdx.x, chunk) + index % 2] =
          channel.scale(first) * channel.global();
    }
  }
}

}  // namespace sluice::device
