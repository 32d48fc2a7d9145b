#pragma once

// INT4 weights for e4m3 inputs. The e4m3 bytes 0 to 15 are those numbers times 2^-9, so a code less
// its zero point needs only a sign and a magnitude. A group's scale is applied in fp32, as its sums
// are promoted.

#include "weights/formats/recoding.cuh"
#include "weights/formats/tile.cuh"

namespace sluice::device {

/// kBlock is 32, 64 or 128, and divides the group size.
template <class Input, int kBlock>
struct Int4AsE4M3 {
  using Element = Input;
  static constexpr int kScaleBlock = kBlock;
  static constexpr int kPromotedSteps = kBlock / 32;
  static constexpr bool kHasWideChannels = false;
  /// A word of codes is one step of one channel. A word of scales is an f32 whose last four bits
  /// are the zero point.
  using Share = TileShare<8, 2 * kChunkBytes / kBlock>;

  static void place_code(Share& share, int step, int pair, int byte, uint32_t code) {
    share.code_word(2 * step + pair % 2) |= code << (8 * byte + pair / 2 * 4);
  }
  static void place_scale(uint32_t* words, int block, int channel, uint32_t bits) {
    words[2 * block + channel] = bits;
  }

  /// Gives zero - code. From the zero point on that is code + 128 - zero, whose top bit tells the
  /// two cases apart. Below it, the codes were stored in reverse.
  static void dequantize(const Share& share, int step, uint32_t* a) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t zero = scale_word(share, step, pair % 2) & 15;
      const uint32_t codes = share.code_word(2 * step + pair % 2) >> pair / 2 * 4 & 0x0F0F0F0F;
      const uint32_t negative = codes + (0x80808080 - zero * 0x01010101);
      const uint32_t is_negative = permute(negative, 0, 0xBA98);
      a[pair] = (negative & is_negative) | ((codes + 0x01010101) & ~is_negative);
    }
  }

  static float late_scale(const Share& share, int step, int channel) {
    return __uint_as_float(scale_word(share, step, channel) & ~15U);
  }

  struct Recoder : RoundingRecoder<0, -9> {
    [[nodiscard]] BlockSurvey inspect(int first) const {
      return inspect_group<kBlock>(channel, first);
    }
    [[nodiscard]] uint32_t code(int k) const {
      const int code = channel.code(k), zero = channel.zero(k);
      return code < zero ? zero - 1 - code : code;
    }
    [[nodiscard]] uint32_t scale(int k, int top) const {
      const float scale = copysignf(magnitude(k, top), -channel.scale(k));
      return (__float_as_uint(scale) + 8 & ~15U) | channel.zero(k);
    }
  };

 private:
  static uint32_t scale_word(const Share& share, int step, int channel) {
    return share.scales.words[step / kPromotedSteps * 2 + channel];
  }
};

}  // namespace sluice::device
