#pragma once

// Read by the host and by the kernel.

#include "device/integers.cuh"

namespace sluice::device::gate {

constexpr int kThreads = 256;
/// A thread writes so many bytes of a row.
constexpr int kRunBytes = 16;

/// Strides count elements.
struct Arguments {
  const void* input;
  void* output;
  int64_t input_stride;
  int64_t output_stride;
  int rows;
  int width;
  float limit;
  bool by_runs;  ///< Every run is whole and aligned.
};

}  // namespace sluice::device::gate
