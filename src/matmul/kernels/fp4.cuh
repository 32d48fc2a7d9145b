#pragma once

// FP4 weights as tensor-core operands. A code whose sign and three other bits are put on the sign,
// the two lowest exponent bits and the top mantissa bit of a 16-bit float is its value times
// 2^kCodeExponent. Scales are recoded to cancel most of that, so one multiplication, which is
// exact, decodes two weights. The channel's factor restores the rest in fp32.

#include "device/floats.cuh"
#include "matmul/kernels/packed.cuh"

namespace sluice::device {

inline uint32_t rotate_right(uint32_t word, int bits) { return __funnelshift_r(word, word, bits); }

/// kBlock is 16 for NVFP4 and 32 for MXFP4.
template <class Input, int kBlock>
struct Fp4 {
  using Element = Input;
  static constexpr int kScaleBlock = kBlock;
  static constexpr int kCodeExponent = Input::kIsBF16 ? -126 : -14;
  static constexpr bool kHasWideChannels = kBlock == 32;

  /// A scale byte is eight bits of a 16-bit float, whose other bits are kScaleFill.
  static constexpr int kScaleShift = Input::kIsBF16 && kBlock == 16 ? 4 : 7;
  static constexpr uint32_t kScaleFill = kScaleShift == 4 ? 0x70007000 : 0;
  /// Each holds two blocks of two channels.
  static constexpr int kScaleWords = kChunk / kBlock / 2;

  /// A lane's share of a packed tile.
  struct alignas(16) Codes {
    uint32_t steps[kStepsPerChunk];
  };
  struct alignas(4 * kScaleWords) Scales {
    uint32_t words[kScaleWords];
  };
  struct Share {
    Codes codes;
    Scales scales;
  };

  static Share load(const uint8_t* tile, int lane) {
    return {reinterpret_cast<const Codes*>(tile)[lane],
            reinterpret_cast<const Scales*>(tile + kTileCodeBytes)[lane / 4]};
  }

  /// Where bit `bit` of the first code of register `pair` lies in a word. The second code is 16
  /// bits further round. The inverse of unpack().
  static constexpr int bit_position(int pair, int bit) {
    constexpr int kBF16[4][4] = {{6, 7, 8, 15}, {9, 10, 11, 18}, {12, 13, 14, 21}, {3, 4, 0, 1}};
    constexpr int kF16[4][4] = {{9, 10, 11, 15}, {1, 2, 3, 7}, {4, 5, 6, 0}, {12, 13, 14, 8}};
    return Input::kIsBF16 ? kBF16[pair][bit] : kF16[pair][bit];
  }

  /// No four shifts of one mask cover a word, so the bits left over are moved by an integer
  /// multiplication, which does several shifts at once.
  static uint32_t unpack(uint32_t word, int pair) {
    if constexpr (Input::kIsBF16) {
      return (pair < 3 ? rotate_right(word, 3 * pair) : (word & 0x001B001B) * 0x4108) & 0x81C081C0;
    } else {
      return (pair < 2 ? word << 8 * pair : (word >> 8 * (pair - 2) & 0x00710071) * 0x8020) &
             0x8E008E00;
    }
  }

  /// The scales of the lane's two channels.
  static uint32_t scale_pair(const Scales& scales, int step) {
    const int block = step * 16 / kBlock;
    const uint32_t word = rotate_right(scales.words[block / 2], block % 2 * 8);
    uint32_t pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;"  // (word & mask) | fill, in one instruction.
        : "=r"(pair)
        : "r"(word), "n"(0x00FF00FF << kScaleShift), "n"(kScaleFill));
    return pair;
  }

  /// The A operand for 16 values of K.
  static void decode(const Share& share, int step, uint32_t* a) {
    const uint32_t scales = scale_pair(share.scales, step);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      a[pair] =
          Input::multiply(unpack(share.codes.steps[step], pair), broadcast_half(scales, pair % 2));
    }
  }
};

}  // namespace sluice::device
