#pragma once

// Blockwise FP8 for 16-bit inputs. A scale is rounded to the input's type, and so is its product
// with a code.

#include "weights/formats/e4m3.cuh"
#include "weights/formats/recoding.cuh"

namespace sluice::device {

/// One 16-bit float for a chunk of each channel.
struct RoundedScales {
  static constexpr int kScaleBlock = kDequantizedChunk;
  static constexpr int kScaleWords = 1;

  static uint32_t scale_pair(const uint32_t* words, int) { return words[0]; }
  static void place_scale(uint32_t* words, int, int channel, uint32_t bits) {
    words[0] |= bits << 16 * channel;
  }
};

template <class Input>
struct Fp8Block : E4M3Codes<Input, RoundedScales> {
  static constexpr bool kHasWideChannels = false;

  struct Recoder : RoundingRecoder<Input::kIsBF16 ? 126 : 14, Fp8Block::kCodeExponent> {
    [[nodiscard]] BlockSurvey inspect(int k) const {
      const float scale = this->channel.scale(k);
      BlockSurvey block =
          inspect_codes<8, kDequantizedChunk>(this->channel, k, ilogbf(scale), !isfinite(scale));
      block.matters &= scale != 0;
      return block;
    }
    [[nodiscard]] uint32_t code(int k) const { return this->channel.code(k); }
    [[nodiscard]] uint32_t scale(int k, int top) const {
      return Input::from_float(copysignf(this->magnitude(k, top), this->channel.scale(k)));
    }
  };
};

}  // namespace sluice::device
