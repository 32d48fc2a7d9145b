#pragma once

// E2M1 codes as tensor-core operands. A code whose sign and three other bits are put on the sign,
// the two lowest exponent bits and the top mantissa bit of a 16-bit float is its value times
// 2^kCodeExponent. Scales are recoded to cancel most of that, so one multiplication, which is
// exact, dequantises two weights. The channel's factor restores the rest in fp32.

#include "weights/formats/tile.cuh"

namespace sluice::device {

template <class Input, class Scales>
struct E2M1Codes : Scales {
  using Element = Input;
  using Share = TileShare<4, Scales::kScaleWords>;
  static constexpr int kCodeExponent = Input::kIsBF16 ? -126 : -14;

  /// Where bit `bit` of the first code of register `pair` lies in a word. The second code is 16
  /// bits further round.
  static constexpr int bit_position(int pair, int bit) {
    constexpr int kBF16[4][4] = {{6, 7, 8, 15}, {9, 10, 11, 18}, {12, 13, 14, 21}, {3, 4, 0, 1}};
    constexpr int kF16[4][4] = {{9, 10, 11, 15}, {1, 2, 3, 7}, {4, 5, 6, 0}, {12, 13, 14, 8}};
    return Input::kIsBF16 ? kBF16[pair][bit] : kF16[pair][bit];
  }

  /// No four shifts of one mask cover a word, so the bits left over are moved by an integer
  /// multiplication, which does several shifts at once.
  static uint32_t unpack(const Share& share, int step, int pair) {
    const uint32_t word = share.code_word(step);
    if constexpr (Input::kIsBF16) {
      return (pair < 3 ? rotate_right(word, 3 * pair) : (word & 0x001B001B) * 0x4108) & 0x81C081C0;
    } else {
      return (pair < 2 ? word << 8 * pair : (word >> 8 * (pair - 2) & 0x00710071) * 0x8020) &
             0x8E008E00;
    }
  }

  /// The inverse of unpack(), for the first or second code of a pair.
  static void place_code(Share& share, int step, int pair, int half, uint32_t code) {
#pragma unroll
    for (int bit = 0; bit < 4; ++bit) {
      share.code_word(step) |= (code >> bit & 1) << (bit_position(pair, bit) + 16 * half) % 32;
    }
  }

  static void dequantize(const Share& share, int step, uint32_t* a) {
    scale_codes<E2M1Codes>(share, step, a);
  }
};

}  // namespace sluice::device
