#pragma once

// MXFP4. Its scales are powers of two, which multiply exactly.

#include "weights/formats/e2m1.cuh"
#include "weights/formats/recoding.cuh"

namespace sluice::device {

template <class Input>
struct Mxfp4 : E2M1Codes<Input, ByteScales<32, 7, 0>> {
  static constexpr bool kHasWideChannels = true;
  using Recoder = PowerRecoder<Mxfp4>;
};

}  // namespace sluice::device
