#pragma once

// MXFP4 and NVFP4 for e4m3 inputs. A block's scale s is folded into a table of the eight magnitudes
// as e4m3, in which `prmt` looks up four codes at a time. They are 0, and s and t = 1.5 s times
// powers of two. Only t is rounded, and only in NVFP4.

#include "weights/formats/recoding.cuh"
#include "weights/formats/tile.cuh"

namespace sluice::device {

/// kBlock is 16 for NVFP4, and 32 for MXFP4.
template <class Input, int kBlock>
struct FoldedFp4 {
  using Element = Input;
  static constexpr int kScaleBlock = kBlock;
  /// Or fewer, in a short stage. Promoting each chunk takes a tenth more time.
  static constexpr int kPromotedSteps = 2 * kStepsPerChunk;
  static constexpr bool kHasWideChannels = true;
  static constexpr bool kIsNvfp4 = kBlock == 16;
  /// A word of codes is one step of one channel, and a word of scales four blocks of one.
  using Share = TileShare<8, 2 * kChunkBytes / kBlock / 4>;

  /// A code's magnitude stays in its nibble. Its sign goes where one shift, or none, puts it on top
  /// of its byte of A.
  static void place_code(Share& share, int step, int pair, int byte, uint32_t code) {
    share.code_word(2 * step + pair % 2) |=
        (code & 7) << (16 * (pair / 2) + 4 * byte) | (code >> 3) << (8 * byte + 7 - pair / 2 * 4);
  }
  static void place_scale(uint32_t* words, int block, int channel, uint32_t byte) {
    words[block / 4 * 2 + channel] |= byte << block % 4 * 8;
  }

  /// Dot products and multiplications stand in for shifts, whose pipe is the busy one.
  static void dequantize(const Share& share, int step, uint32_t* a) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t word = share.code_word(2 * step + pair % 2);
      const uint2 table = table_of(share, block_of(step, pair), pair % 2);
      const uint32_t nibbles = word & 0x77777777;
      const uint32_t magnitudes =
          permute(table.x, table.y, pair < 2 ? nibbles : __dp2a_lo(nibbles, 0x100U, 0U));
      a[pair] = magnitudes | (word << pair / 2 * 4 & 0x80808080);
    }
  }

  static float late_scale(const Share&, int /*step*/, int /*channel*/) { return 1; }

  /// Of a wide channel, whose scales are as they came.
  static double wide_weight(const Share& share, int step, int pair, int byte) {
    const int block = block_of(step, pair);
    const uint32_t scale = share.scales.words[block / 4 * 2 + pair % 2] >> block % 4 * 8 & 255;
    const uint32_t word = share.code_word(2 * step + pair % 2);
    const uint32_t code =
        (word >> (16 * (pair / 2) + 4 * byte) & 7) | (word >> (8 * byte + 4 - pair / 2 * 4) & 8);
    const float value = e2m1_to_float(in_table_order(code));
    if constexpr (!kIsNvfp4) return double{value} * scale_value(scale);
    const uint32_t bits = __float_as_uint(value * scale_value(scale));
    return __uint_as_float(bits + 0x7FFFF + (bits >> 20 & 1) & 0xFFF00000);  // As t is rounded.
  }

  struct Recoder {
    /// s / 2 must be a normal e4m3, and 4 t at most 448.
    static constexpr int kTopExponent = kIsNvfp4 ? 5 : 6;
    static constexpr int kWidestSpread = kTopExponent + 5;
    const Channel& channel;
    const double global = channel.global();

    [[nodiscard]] float value(int k) const { return scale_value(channel.scale_byte(k)); }
    [[nodiscard]] BlockSurvey inspect(int k) const {
      BlockSurvey block = inspect_codes<4, kBlock>(channel, k, ilogbf(value(k)), isnan(value(k)));
      block.matters &= value(k) != 0;
      return block;
    }
    [[nodiscard]] float factor(int top) const {
      return ldexp(fabs(global), top == kWide ? 0 : top - kTopExponent);
    }
    [[nodiscard]] uint32_t code(int k) const {
      if (value(k) == 0) return 0;
      return in_table_order(channel.code(k)) ^ ((value(k) < 0) != (global < 0)) << 3;
    }
    /// s, or for NVFP4 s + t - 4, whose upper seven bits are s.
    [[nodiscard]] uint32_t scale(int k, int top) const {
      if (top == kWide) return channel.scale_byte(k) & (kIsNvfp4 ? 0x7F : 0xFF);
      const int exponent = ilogbf(value(k));
      // A block of zeros may have any scale.
      if (!isfinite(value(k)) || exponent > top || exponent < top - kWidestSpread) return 0x40;
      const uint32_t mantissa = __float_as_uint(ldexpf(value(k), -exponent)) >> 20 & 7;
      const uint32_t s = (exponent - top + kTopExponent + 7) * 8 + mantissa;
      return kIsNvfp4 ? 2 * s + (mantissa >= 1 && mantissa <= 5) : s;
    }
  };

 private:
  static constexpr int block_of(int step, int pair) { return (32 * step + pair / 2 * 16) / kBlock; }
  static float scale_value(uint32_t byte) {
    return kIsNvfp4 ? e4m3_to_float(byte) : e8m0_to_float(byte);
  }

  /// The table is {0, s / 2, t, s, 2 s, 2 t, 4 s, 4 t}, which E2M1 has with t and s swapped.
  static uint32_t in_table_order(uint32_t code) { return code ^ ((code & 6) == 2); }

  static uint2 table_of(const Share& share, int block, int channel) {
    const uint32_t word = share.scales.words[block / 4 * 2 + channel];
    // Multiplying spreads s and t - 4 over the bytes. Adding 8 to a byte doubles its value.
    constexpr uint2 kOffsets{0x00040000 - 0x00000800, 0x14100C08};
    if constexpr (kIsNvfp4) {
      const uint32_t s = word >> 1 & 0x7F7F7F7F;
      const uint32_t both = permute(s, word - s, 0x8840 + block % 4 * 0x11);
      return {both * 0x01000100 + kOffsets.x, both * 0x00010001 + kOffsets.y};
    }
    const uint32_t s = __dp4a(word, 1U << block % 4 * 8, 0U);
    return {s * 0x01010100 + kOffsets.x, s * 0x01010101 + kOffsets.y};
  }
};

}  // namespace sluice::device
