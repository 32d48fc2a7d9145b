#pragma once

// NVFP4. A scale's sign goes into the codes, and a zero clears them. The rest is a normal number
// with five exponent bits: E4M3 times 2^119 in bf16, or 2^7 in f16.

#include "weights/formats/e2m1.cuh"
#include "weights/formats/recoding.cuh"

namespace sluice::device {

template <class Input>
struct Nvfp4
    : E2M1Codes<Input, ByteScales<16, Input::kIsBF16 ? 4 : 7, Input::kIsBF16 ? 0x70007000 : 0>> {
  static constexpr bool kHasWideChannels = false;

  struct Recoder {
    const Channel& channel;

    [[nodiscard]] BlockSurvey inspect(int k) const {
      return {.has_nan = (channel.scale_byte(k) & 0x7F) == 0x7F};
    }
    [[nodiscard]] float factor(int) const { return channel.global() * 0x1p7; }
    [[nodiscard]] uint32_t code(int k) const {
      const int byte = channel.scale_byte(k);
      return (byte & 0x7F) == 0 ? 0 : channel.code(k) ^ (byte >> 4 & 8);
    }
    [[nodiscard]] uint32_t scale(int k, int) const {
      const float value = e4m3_to_float(min(channel.scale_byte(k) & 0x7F, 0x7E));
      const uint32_t bits = Input::from_float(value * (Input::kIsBF16 ? 0x1p119f : 0x1p7f));
      return bits >> Nvfp4::kScaleShift & 255;
    }
  };
};

}  // namespace sluice::device
