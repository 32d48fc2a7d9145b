#pragma once

#include "matmul/kernels/packed.cuh"

namespace sluice::device {

constexpr int kPackThreads = kTileChannels * kWarpSize;

struct PackArguments {
  PackedMatrix packed;
  const uint8_t* codes;
  int64_t code_pitch;
  const uint8_t* scales;
  int64_t scale_pitch;
  /// Four bytes on the device with any alignment or, if null, `global_value`.
  const uint8_t* global_scale;
  float global_value;
  bool global_divides;
};

}  // namespace sluice::device
