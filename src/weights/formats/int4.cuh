#pragma once

// INT4 weights. The low byte of a 16-bit float counts its smallest subnormal, so either nibble of
// it is a number as it stands. One exact multiply-add makes that the code less its zero point,
// times 2^kCodeExponent. The product of that with the scale is rounded.

#include "weights/formats/recoding.cuh"
#include "weights/formats/tile.cuh"

namespace sluice::device {

/// kBlock is 16, 32 or 64, and divides the group size.
template <class Input, int kBlock>
struct Int4 {
  using Element = Input;
  static constexpr int kScaleBlock = kBlock;
  static constexpr int kCodeExponent = Input::kIsBF16 ? -6 : -9;
  static constexpr bool kHasWideChannels = false;
  /// A bf16 scale needs 12 bits, five of them its exponent, which leaves room for the zero point.
  static constexpr int kWordsPerBlock = Input::kIsBF16 ? 1 : 2;
  using Share = TileShare<4, kDequantizedChunk / kBlock * kWordsPerBlock>;

  static void place_code(Share& share, int step, int pair, int half, uint32_t code) {
    share.code_word(step) |= code << (4 * pair + 16 * half);
  }

  /// `bits` is a positive scale, in bf16 from 2^-31 to below 2, and above it the zero point.
  static void place_scale(uint32_t* words, int block, int channel, uint32_t bits) {
    words[block * kWordsPerBlock] |= (bits & (Input::kIsBF16 ? 0x0FFF : 0xFFFF)) << 16 * channel;
    words[(block + 1) * kWordsPerBlock - 1] |= bits >> 16 << (12 + 16 * channel);
  }

  static uint32_t scale_pair(const uint32_t* words, int step) {
    const uint32_t word = words[step * 16 / kBlock * kWordsPerBlock];
    return Input::kIsBF16 ? mask_and_fill<0x0FFF0FFF, 0x30003000>(word) : word;
  }

  static uint32_t unpack(const Share& share, int step, int pair) {
    const uint32_t zeros = share.scales.words[(step * 16 / kBlock + 1) * kWordsPerBlock - 1] >> 12;
    const uint32_t offsets = Input::multiply(zeros & kLowNibbles, kLargestPower | 0x80008000);
    const bool high = pair % 2 == 1;
    return Input::multiply_add(share.code_word(step) >> pair / 2 * 8 & kLowNibbles << 4 * high,
                               high ? kSixteenthOfIt : kLargestPower,
                               broadcast_half(offsets, pair % 2));
  }

  static void dequantize(const Share& share, int step, uint32_t* a) {
    scale_codes<Int4>(share, step, a);
  }

  /// Its scale may wait for a chunk's accumulators, which is cheaper while they are few.
  static constexpr bool kScalesAccumulators = kBlock == kDequantizedChunk;

  /// A negative scale mirrors its codes and its zero point, and a zero one makes them equal.
  struct Recoder : RoundingRecoder<Input::kIsBF16 ? -1 : 14, kCodeExponent> {
    [[nodiscard]] uint32_t adjusted(int k, uint32_t nibble) const {
      const float scale = this->channel.scale(k);
      return scale > 0 ? nibble : scale < 0 ? 15 - nibble : 0;
    }
    [[nodiscard]] BlockSurvey inspect(int first) const {
      return inspect_group<kBlock>(this->channel, first);
    }
    [[nodiscard]] uint32_t code(int k) const { return adjusted(k, this->channel.code(k)); }
    [[nodiscard]] uint32_t scale(int k, int top) const {
      const float magnitude = fmaxf(this->magnitude(k, top), Input::kIsBF16 ? 0x1p-31f : 0);
      return Input::from_float(magnitude) | adjusted(k, this->channel.zero(k)) << 16;
    }
  };

 private:
  static constexpr uint32_t kLowNibbles = 0x000F000F;
  static constexpr uint32_t kLargestPower = Input::kIsBF16 ? 0x7F007F00 : 0x78007800;
  static constexpr uint32_t kSixteenthOfIt = Input::kIsBF16 ? 0x7D007D00 : 0x68006800;
};

}  // namespace sluice::device
