#pragma once

#include "device/sync.cuh"
#include "ops/select_rows/kernels/arguments.cuh"

namespace sluice::device {

/// A thread keeps to its bytes of the columns, and walks down the rows.
inline void select_rows(const SelectRowsArguments& arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t first = int64_t{blockIdx.x * blockDim.x + threadIdx.x} * kSelectedBytes;
  const int count = min(arguments.width - first, int64_t{kSelectedBytes});
  if (count <= 0) return;
  for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < arguments.output_rows;
       row += gridDim.y * blockDim.y) {
    const uint8_t* from = arguments.source(row);
    uint8_t* to = arguments.output + row * arguments.output_pitch;
    const uint64_t addresses = reinterpret_cast<uint64_t>(from) | reinterpret_cast<uint64_t>(to);
    if (count == kSelectedBytes && addresses % kSelectedBytes == 0) {
      *reinterpret_cast<uint4*>(to + first) =
          from != nullptr ? *reinterpret_cast<const uint4*>(from + first) : uint4{};
    } else {
      for (int i = 0; i < count; ++i) to[first + i] = from != nullptr ? from[first + i] : 0;
    }
  }
}

}  // namespace sluice::device
