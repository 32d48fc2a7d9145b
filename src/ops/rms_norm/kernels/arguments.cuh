#pragma once

#include "ops/quantize/kernels/arguments.cuh"

namespace sluice::device {

/// A block keeps its whole row in registers, with up to so many runs in each thread.
constexpr int kMostNormRuns = 4;
constexpr int kMostNormWidth = kMostNormRuns * kRegionThreads * kRun;

/// Null where an operand is left out.
struct PlainRows {
  uint8_t* data;
  int64_t pitch;  ///< In bytes.

  [[nodiscard]] constexpr uint8_t* row(int index) const { return data + index * pitch; }
};

struct RmsNormArguments {
  /// The input and the quantised output. Its `aligned` speaks for all operands.
  QuantizeArguments common;
  PlainRows residual;
  PlainRows weight;
  PlainRows sum;
  PlainRows output;
  float inverse_k;
  float epsilon;
  float weight_offset;
  // For a sandwich.
  float sum_scale;
  PlainRows input_weight;
};

}  // namespace sluice::device
