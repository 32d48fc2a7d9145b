#pragma once

// What each decoded format makes of stored codes and scales. A channel is surveyed first, so that
// its scales can be stored relative to the largest that matters: its `top` exponent. A recoder has
//   inspect(k): the block of the channel that starts at k;
//   factor(top), which is positive if the format has wide channels;
//   code(k) and scale(k, top): what the format's place_code and place_scale take.

#include "gemm/kernels/formats/fp4.cuh"
#include "gemm/kernels/formats/fp8.cuh"
#include "gemm/kernels/formats/int4.cuh"
#include "weights/pack/kernels/channel.cuh"

namespace sluice::device {

/// In place of a top exponent.
constexpr int kWide = 1 << 20;

struct Block {
  int exponent = 0;
  bool matters = false;  ///< It has a weight that is not zero.
  bool has_nan = false;
};

/// Looks at the magnitudes of kCount codes of kBits each.
template <int kBits, int kCount>
Block inspect_codes(const Channel& channel, int first, int exponent, bool scale_is_nan) {
  constexpr uint32_t kMagnitude = (1 << (kBits - 1)) - 1;
  uint32_t largest = 0;
  for (int k = first; k < first + kCount; ++k) largest = max(largest, channel.code(k) & kMagnitude);
  return {exponent, largest != 0, scale_is_nan || largest == 0x7F};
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
    return channel.format() == StoredFormat::FP8 ? 127 : channel.scale_byte(k);
  }
  [[nodiscard]] Block inspect(int k) const {
    return inspect_codes<kBits, 32>(channel, k, byte(k) - 127, byte(k) == 255);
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

template <class Format>
struct Recoder : PowerRecoder<Format> {};

/// NVFP4. A scale's sign goes into the codes, and a zero clears them. The rest is a normal number
/// with five exponent bits: E4M3 times 2^119 or 2^7.
template <class Input>
struct Recoder<Fp4<Input, 16>> {
  const Channel& channel;

  [[nodiscard]] Block inspect(int k) const {
    return {.has_nan = (channel.scale_byte(k) & 0x7F) == 0x7F};
  }
  [[nodiscard]] float factor(int) const { return channel.global() * 0x1p7; }
  [[nodiscard]] uint32_t code(int k) const {
    const int byte = channel.scale_byte(k);
    return (byte & 0x7F) == 0 ? 0 : channel.code(k) ^ (byte >> 4 & 8);
  }
  [[nodiscard]] uint32_t scale(int k, int) const {
    const float value = e4m3_to_float(min(channel.scale_byte(k) & 0x7F, 0x7E));
    return Input::from_float(value * (Input::kIsBF16 ? 0x1p119f : 0x1p7f)) >>
               Fp4<Input, 16>::kScaleShift &
           255;
  }
};

/// A scale of any value becomes a 16-bit float, the top one with exponent kTopExponent.
template <class Input, int kTopExponent, int kCodeExponent>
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

template <class Input>
struct Recoder<Fp8<Input, RoundedScales>>
    : RoundingRecoder<Input, Input::kIsBF16 ? 126 : 14, Fp8<Input, RoundedScales>::kCodeExponent> {
  [[nodiscard]] Block inspect(int k) const {
    const float scale = this->channel.scale(k);
    Block block =
        inspect_codes<8, kDecodedChunk>(this->channel, k, ilogbf(scale), !isfinite(scale));
    block.matters &= scale != 0;
    return block;
  }
  [[nodiscard]] uint32_t code(int k) const { return this->channel.code(k); }
  [[nodiscard]] uint32_t scale(int k, int top) const {
    return Input::from_float(copysignf(this->magnitude(k, top), this->channel.scale(k)));
  }
};

/// A negative scale mirrors its codes and its zero point, and a zero one makes them equal.
template <class Input, int kBlock>
struct Recoder<Int4<Input, kBlock>>
    : RoundingRecoder<Input, Input::kIsBF16 ? -1 : 14, Int4<Input, kBlock>::kCodeExponent> {
  [[nodiscard]] uint32_t adjusted(int k, uint32_t nibble) const {
    const float scale = this->channel.scale(k);
    return scale > 0 ? nibble : scale < 0 ? 15 - nibble : 0;
  }
  [[nodiscard]] Block inspect(int first) const {
    const Channel& channel = this->channel;
    const float scale = channel.scale(first);
    const int zero = channel.zero(first);
    bool matters = false;
    for (int k = first; k < first + kBlock && channel.has(k); ++k)
      matters |= channel.code(k) != zero;
    return {ilogbf(scale), matters && scale != 0, !isfinite(scale)};
  }
  [[nodiscard]] uint32_t code(int k) const { return adjusted(k, this->channel.code(k)); }
  [[nodiscard]] uint32_t scale(int k, int top) const {
    const float magnitude = fmaxf(this->magnitude(k, top), Input::kIsBF16 ? 0x1p-31f : 0);
    return Input::from_float(magnitude) | adjusted(k, this->channel.zero(k)) << 16;
  }
};

}  // namespace sluice::device
