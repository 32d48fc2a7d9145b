#pragma once

#include "device/faults.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device {

/// A run is so many consecutive values of a row: what one thread rounds at a time.
constexpr int kRun = 16;
constexpr int kQuantizeThreads = 256;
/// The most threads of a block that shares one scale, and the runs that each keeps in registers.
constexpr int kRegionThreads = 512;
constexpr int kKeptRuns = 2;

/// Where blocks combine a tensor's largest magnitude. All zero between launches.
struct TensorSurvey {
  uint32_t largest_bits;
  uint32_t blocks_done;
};

struct QuantizeArguments {
  const uint8_t* input;
  uint8_t* codes;
  uint8_t* scales;
  float* tensor_scale;
  TensorSurvey* survey;
  FaultRecord* status;  ///< Beside a given scale.
  // In bytes.
  int64_t input_pitch;
  int64_t code_pitch;
  int64_t scale_row_pitch;
  int64_t scale_column_pitch;
  int rows;
  int k;
  /// Whole runs of values and of codes lie on their alignment.
  bool aligned;
  bool swizzled;
  bool divides;
  bool power_of_two;
};

}  // namespace sluice::device
