#pragma once

// What the recoders share. A format's Recoder turns a checkpoint's codes and scales into those of
// its tile. A channel is surveyed first, so that its scales can be stored relative to the largest
// that matters: its `top` exponent. A recoder has
//   inspect(k): the block of the channel that starts at k;
//   factor(top), which is positive if the format has wide channels;
//   code(k) and scale(k, top): what the format's place_code and place_scale take.

#include "weights/pack/kernels/channel.cuh"

namespace sluice::device {

/// In place of a top exponent.
constexpr int kWide = 1 << 20;

struct BlockSurvey {
  int exponent = 0;
  bool matters = false;  ///< It has a weight that is not zero.
  bool has_nan = false;
};

/// Looks at the magnitudes of kCount codes of kBits each.
template <int kBits, int kCount>
BlockSurvey inspect_codes(const Channel& channel, int first, int exponent, bool scale_is_nan) {
  constexpr uint32_t kMagnitude = (1 << (kBits - 1)) - 1;
  uint32_t largest = 0;
  for (int k = first; k < first + kCount; ++k) largest = max(largest, channel.code(k) & kMagnitude);
  return {exponent, largest != 0, scale_is_nan || largest == 0x7F};
}

/// The same for integer codes with a zero point.
template <int kCount>
BlockSurvey inspect_group(const Channel& channel, int first) {
  const float scale = channel.scale(first);
  const int zero = channel.zero(first);
  bool matters = false;
  for (int k = first; k < first + kCount && channel.has(k); ++k) matters |= channel.code(k) != zero;
  return {ilogbf(scale), matters && scale != 0, !isfinite(scale)};
}

/// E8M0 scales become powers of two of the activation type, the top one its largest.
template <class Format>
struct PowerRecoder {
  static constexpr bool kBF16 = Format::Element::kIsBF16;
  static constexpr int kBits = Format::Share::kCodeWords;
  /// Binades between a channel's scales beyond which it is wide. In bf16 this keeps products far
  /// from fp32's underflow; in f16 weights stay within five bits of a normal number.
  static constexpr int kWidestSpread = kBF16 ? 40 : 17;
  const Channel& channel;
  const double global = channel.global();

  [[nodiscard]] int byte(int k) const {
    return channel.has_row_scale() ? 127 : channel.scale_byte(k);
  }
  [[nodiscard]] BlockSurvey inspect(int k) const {
    return inspect_codes<kBits, Format::kScaleBlock>(channel, k, byte(k) - 127, byte(k) == 255);
  }
  [[nodiscard]] float factor(int top) const {
    return ldexp(fabs(global), top == kWide ? 0 : top - Format::kCodeExponent - (kBF16 ? 127 : 15));
  }
  [[nodiscard]] uint32_t code(int k) const { return channel.code(k) ^ (global < 0) << (kBits - 1); }
  [[nodiscard]] uint32_t scale(int k, int top) const {
    if (top == kWide) return byte(k);
    const int below = min(max(top + 127 - byte(k), 0), kWidestSpread);  // Zeros may be anywhere.
    return kBF16 ? 254 - below : (30 - below) << 3;
  }
};

/// A scale of any value becomes a 16-bit float, the top one with exponent kTopExponent.
template <int kTopExponent, int kCodeExponent>
struct RoundingRecoder {
  const Channel& channel;

  [[nodiscard]] float factor(int top) const {
    return ldexp(channel.global(), top - kTopExponent - kCodeExponent);
  }
  /// Blocks of zeros may have any scale, and must not become infinite.
  [[nodiscard]] float magnitude(int k, int top) const {
    const float scale = fabsf(channel.scale(k));
    return ilogbf(scale) > top ? 0 : ldexpf(scale, kTopExponent - top);
  }
};

}  // namespace sluice::device
