#pragma once

#include "device/faults.cuh"
#include "weights/stored/kernels/fragments.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device {

constexpr int kDequantizeThreads = 256;

struct DequantizeArguments {
  StoredMatrix source;
  /// The source's row for each row of the output; null to take them in order.
  const void* ids;
  FaultRecord* status;  ///< Beside ids.
  uint8_t* output;
  int64_t output_pitch;
  int rows;
  bool wide_ids;
  /// Scales and whole fragments lie on their alignment, and each fragment under one scale.
  bool by_fragments;
};

}  // namespace sluice::device
