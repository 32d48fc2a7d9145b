#pragma once

// MXFP8, whose scales are powers of two and multiply exactly. FP8 for 16-bit inputs is packed as
// MXFP8 with scales of 1, and its row's scale goes into the channel's factor.

#include "weights/formats/e4m3.cuh"
#include "weights/formats/recoding.cuh"

namespace sluice::device {

template <class Input>
struct Mxfp8 : E4M3Codes<Input, ByteScales<32, 7, 0>> {
  static constexpr bool kHasWideChannels = true;
  using Recoder = PowerRecoder<Mxfp8>;
};

}  // namespace sluice::device
