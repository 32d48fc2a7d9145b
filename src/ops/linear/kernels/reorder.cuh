#pragma once

// Puts an input's columns in the order of a weight with act-order. Read by the host and by kernels.

#include "device/integers.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device {

constexpr int kReorderThreads = 256;

struct ReorderArguments {
  const int* order;
  const uint16_t* input;
  int64_t input_stride;
  uint16_t* output;
  int64_t output_stride;
  int rows;
  int k;
};

#ifdef __CUDACC_RTC__
/// A thread takes one column of every gridDim.y-th row.
inline void reorder_columns(const ReorderArguments& arguments) {
  const int column = blockIdx.x * kReorderThreads + threadIdx.x;
  const int source = arguments.order[min(column, arguments.k - 1)];
  pdl_launch_and_wait();
  if (column >= arguments.k) return;
  const uint16_t* __restrict__ input = arguments.input + source;
  uint16_t* __restrict__ output = arguments.output + column;
#pragma unroll 8
  for (int row = blockIdx.y; row < arguments.rows; row += gridDim.y) {
    output[row * arguments.output_stride] = input[row * arguments.input_stride];
  }
}
#endif

}  // namespace sluice::device
