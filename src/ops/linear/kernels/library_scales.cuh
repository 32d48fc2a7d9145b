#pragma once

// Puts block scales where cuBLASLt wants them. Read by the host and by kernels.

#include "gemm/kernels/arguments.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device {

constexpr int kArrangeThreads = 256;

struct ArrangeArguments {
  PackedMatrix weight;
  InputScales input;
  int rows;
  float* by_chunk;  ///< The input's: [chunk][row].
  float* by_block;  ///< The weight's: [128 channels][chunk], with rows of whole fours.

  [[nodiscard]] constexpr int blocks() const { return divide_up(weight.n, 128); }
  [[nodiscard]] constexpr int block_pitch() const { return divide_up(weight.chunks, 4) * 4; }
};

#ifdef __CUDACC_RTC__
/// A thread takes a row or a block, and every gridDim.y-th chunk.
inline void arrange_scales(const ArrangeArguments& arguments) {
  const PackedMatrix& weight = arguments.weight;
  const InputScales& input = arguments.input;
  const auto* scales = static_cast<const float*>(input.data);
  const int64_t index = blockIdx.x * kArrangeThreads + threadIdx.x;
  pdl_launch_and_wait();
  for (int64_t chunk = blockIdx.y; chunk < weight.chunks; chunk += gridDim.y) {
    if (index < arguments.rows) {
      arguments.by_chunk[chunk * arguments.rows + index] =
          scales[index * input.row_stride + chunk * input.chunk_stride];
    } else if (const int64_t block = index - arguments.rows; block < arguments.blocks()) {
      arguments.by_block[block * arguments.block_pitch() + chunk] =
          weight.block_scales[2 * weight.tile_index(block * 128 / kTileChannels, chunk)];
    }
  }
}
#endif

}  // namespace sluice::device
