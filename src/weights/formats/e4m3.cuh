#pragma once

// E4M3 codes for 16-bit inputs. As with E2M1, a code's bits become a 16-bit float that is its
// value times 2^kCodeExponent, and the scale cancels most of that.

#include "weights/formats/tile.cuh"

namespace sluice::device {

template <class Input, class Scales>
struct E4M3Codes : Scales {
  using Element = Input;
  using Share = TileShare<8, Scales::kScaleWords>;
  static constexpr int kCodeExponent = Input::kIsBF16 ? -120 : -8;

  static uint32_t unpack(const Share& share, int step, int pair) {
    // Two bytes, each with its sign in the eight bits above it.
    const uint32_t extended =
        permute(share.code_word(2 * step + pair / 2), 0, pair % 2 == 0 ? 0x9180 : 0xB3A2);
    return Input::kIsBF16 ? extended << 4 & 0x87F087F0 : extended << 7 & 0xBF80BF80;
  }

  static void place_code(Share& share, int step, int pair, int half, uint32_t code) {
    share.code_word(2 * step + pair / 2) |= code << (pair % 2 * 16 + half * 8);
  }

  static void dequantize(const Share& share, int step, uint32_t* a) {
    scale_codes<E4M3Codes>(share, step, a);
  }
};

}  // namespace sluice::device
