#pragma once

#include "device/faults.cuh"

namespace sluice::device {

constexpr int kSelectRowsThreads = 256;
/// The bytes that a thread moves from each row.
constexpr int kSelectedBytes = 16;

struct SelectRowsArguments {
  const uint8_t* input;
  const uint32_t* indices;
  uint8_t* output;
  FaultRecord* status;
  // In bytes.
  int64_t input_pitch;
  int64_t output_pitch;
  int64_t width;
  int input_rows;
  int output_rows;
  int index_offset;
  bool signed_indices;

  /// The input's row for this one of the output; null if there is none.
  [[nodiscard]] const uint8_t* source(int row) const {
    const uint32_t bits = indices[row];
    const int64_t index = (signed_indices ? int64_t{static_cast<int>(bits)} : bits) + index_offset;
    if (index >= 0 && index < input_rows) return input + index * input_pitch;
    if (index != -1 && bits != ~0U) report(status, Fault::RowIndex);
    return nullptr;
  }
};

}  // namespace sluice::device
