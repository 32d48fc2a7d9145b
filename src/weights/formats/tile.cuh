#pragma once

// What the quantised formats share. A lane loads its Share of a tile, and the format's dequantize()
// turns that into the A fragment of each MMA step. Register `pair` of A holds two neighbours along
// K, or four in e4m3: of the lane's first channel if `pair` is even, else of its second.

#include "device/floats.cuh"
#include "device/sync.cuh"
#include "weights/packed.cuh"

namespace sluice::device {

inline uint32_t rotate_right(uint32_t word, int bits) { return __funnelshift_r(word, word, bits); }

/// (word & kMask) | kFill, in one instruction.
template <uint32_t kMask, uint32_t kFill>
uint32_t mask_and_fill(uint32_t word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "n"(kMask), "n"(kFill));
  return word;
}

/// Picks four of the eight bytes by nibbles. One with its top bit set spreads that byte's sign.
inline uint32_t permute(uint32_t low, uint32_t high, uint32_t nibbles) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(nibbles));
  return low;
}

/// The values that a lane has of one channel of a tile.
template <class Format>
struct LaneValues {
  static constexpr int kInRegister = 4 / sizeof(typename Format::Element::Storage);
  static constexpr int kCount = 2 * kStepsPerChunk * kInRegister;
  static constexpr int kChunk = 4 * kCount;
  static constexpr int kCodeBits = 16 * Format::Share::kCodeWords / kCount;

  static constexpr int step(int i) { return i / (2 * kInRegister); }
  static constexpr int pair(int i, int channel) { return i / kInRegister % 2 * 2 + channel; }
  static constexpr int within(int i) { return i % kInRegister; }
  /// In the chunk.
  static int column(int i, int lane) {
    return (i / kInRegister * 4 + lane % 4) * kInRegister + within(i);
  }
};

/// A lane's codes, and the scales that it shares with three others.
template <int kWords, int kScaleWords>
struct TileShare {
  static constexpr int kCodeWords = kWords;
  static constexpr int kCodeBytes = 4 * kCodeWords * kWarpSize;
  static constexpr int kTileBytes = quantized_tile_bytes(kWords, kScaleWords);

  /// Each part is read with one instruction.
  template <int kCount>
  struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
    uint32_t words[kCount];
  };
  Words<4> code_parts[kCodeWords / 4];
  Words<kScaleWords> scales;

  [[nodiscard]] uint32_t& code_word(int index) { return code_parts[index / 4].words[index % 4]; }
  [[nodiscard]] uint32_t code_word(int index) const {
    return code_parts[index / 4].words[index % 4];
  }

  static TileShare load(const uint8_t* tile, int lane) {
    TileShare share;
#pragma unroll
    for (int part = 0; part < kCodeWords / 4; ++part) {
      share.code_parts[part] = reinterpret_cast<const Words<4>*>(tile)[part * kWarpSize + lane];
    }
    share.scales = reinterpret_cast<const Words<kScaleWords>*>(tile + kCodeBytes)[lane / 4];
    return share;
  }

  void store(uint8_t* tile, int lane) const {
    for (int part = 0; part < kCodeWords / 4; ++part) {
      reinterpret_cast<Words<4>*>(tile)[part * kWarpSize + lane] = code_parts[part];
    }
    if (lane % 4 == 0) reinterpret_cast<Words<kScaleWords>*>(tile + kCodeBytes)[lane / 4] = scales;
  }
};

/// Scales that are eight bits of a 16-bit float, from bit kShift up; its other bits are kFill. A
/// word holds two blocks of two channels.
template <int kBlock, int kShift, uint32_t kFill>
struct ByteScales {
  static constexpr int kScaleBlock = kBlock;
  static constexpr int kScaleShift = kShift;
  static constexpr int kScaleWords = kDequantizedChunk / kBlock / 2;

  /// The scales of the lane's two channels.
  static uint32_t scale_pair(const uint32_t* words, int step) {
    const int block = step * 16 / kBlock;
    return mask_and_fill<0x00FF00FF << kShift, kFill>(
        rotate_right(words[block / 2], block % 2 * 8));
  }

  static void place_scale(uint32_t* words, int block, int channel, uint32_t byte) {
    words[block / 2] |= rotate_right(byte, 64 - kShift - block % 2 * 8 - channel * 16);
  }
};

/// dequantize() for a format whose unpacked codes are 16-bit floats, to be multiplied by their
/// scales.
template <class Format>
void scale_codes(const typename Format::Share& share, int step, uint32_t* a) {
  const uint32_t scales = Format::scale_pair(share.scales.words, step);
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    a[pair] = Format::Element::multiply(Format::unpack(share, step, pair),
                                        broadcast_half(scales, pair % 2));
  }
}

}  // namespace sluice::device
