#pragma once

// E4M3 weights for 16-bit inputs. As with FP4, a code's bits become a 16-bit float that is its
// value times 2^kCodeExponent, and the scale cancels most of that.

#include "gemm/kernels/formats/tile.cuh"

namespace sluice::device {

/// Powers of two, which multiply exactly: MXFP8, and FP8 whose one scale is in the factor.
struct PowerScales : ByteScales<32, 7, 0> {
  static constexpr bool kHasWideChannels = true;
};

/// One 16-bit float for a chunk of each channel.
struct RoundedScales {
  static constexpr bool kHasWideChannels = false;
  static constexpr int kScaleBlock = kDecodedChunk;
  static constexpr int kScaleWords = 1;

  static uint32_t scale_pair(const uint32_t* words, int) { return words[0]; }
  static void place_scale(uint32_t* words, int, int channel, uint32_t bits) {
    words[0] |= bits << 16 * channel;
  }
};

template <class Input, class Scales>
struct Fp8 : Scales {
  using Element = Input;
  using Share = TileShare<8, Scales::kScaleWords>;
  static constexpr int kCodeExponent = Input::kIsBF16 ? -120 : -8;

  static uint32_t unpack(const Share& share, int step, int pair) {
    uint32_t extended;  // Two bytes, each with its sign in the eight bits above it.
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(extended)
        : "r"(share.code_word(2 * step + pair / 2)), "r"(pair % 2 == 0 ? 0x9180 : 0xB3A2));
    return Input::kIsBF16 ? extended << 4 & 0x87F087F0 : extended << 7 & 0xBF80BF80;
  }

  static void place_code(Share& share, int step, int pair, int half, uint32_t code) {
    share.code_word(2 * step + pair / 2) |= code << (pair % 2 * 16 + half * 8);
  }

  static void decode(const Share& share, int step, uint32_t* a) {
    scale_codes<Fp8>(share, step, a);
  }
};

}  // namespace sluice::device
