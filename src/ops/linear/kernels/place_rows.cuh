#pragma once

// Brings an input in NVFP4 or MXFP8, with any strides and layout of scales, into the form of
// block_scaled_rows.cuh.

#include "weights/stored/kernels/stored_matrix.cuh"

#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#include "gemm/kernels/block_scaled_rows.cuh"
#endif

namespace sluice::device {

constexpr int kPlaceThreads = 128;

struct PlaceArguments {
  StoredMatrix input;
  uint8_t* output;
  int64_t pitch;
  int chunks;
  int chunk_bytes;
};

#ifdef __CUDACC_RTC__
/// A thread takes a run of 16 codes. Those past K are zeros.
template <int kBits>
void place_rows(const PlaceArguments& arguments) {
  pdl_launch_dependents();
  pdl_wait();
  const StoredMatrix& input = arguments.input;
  const int run = blockIdx.x * kPlaceThreads + threadIdx.x;
  if (run >= 4 * arguments.chunks) return;
  for (int row = blockIdx.y; row < input.n; row += gridDim.y) {
    Fragment<2 * kBits> codes = {};
    const bool exists = 16 * run < input.k;
    if (exists)
      memcpy(&codes, input.codes + row * input.code_pitch + run * sizeof(codes), sizeof(codes));
    place_run(arguments.output + row * arguments.pitch + int64_t{run / 4} * arguments.chunk_bytes,
              run % 4, codes, exists ? input.scale_byte(row, 16 * run) : 0);
  }
}
#endif

}  // namespace sluice::device
