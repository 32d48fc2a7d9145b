#pragma once

// After a gate, 256 channels are one block of the next GEMM's blockwise FP8 input. So a staged tile
// is quantised on its way out, to the bits that a QuantizePlan gives.

#include "gemm/kernels/terms.cuh"
#include "ops/quantize/kernels/quantize.cuh"

namespace sluice::device {

template <class Terms>
struct QuantizesBlocks : Terms {
  /// By all consumer warps. The output is the codes.
  template <Tiling kTiling>
  static __forceinline__ void quantize_staged(const GemmArguments& arguments, const Tile& tile) {
    constexpr int kRuns = 128 / kRun;
    constexpr int kThreads = kTiling.consumer_threads();
    static_assert(kTiling.channels() == 2 * kRuns * kRun);
    const QuantizeArguments blocks{.codes = static_cast<uint8_t*>(arguments.output),
                                   .scales = reinterpret_cast<uint8_t*>(arguments.output_scales),
                                   .code_pitch = arguments.output_stride,
                                   .scale_row_pitch = sizeof(float),
                                   .scale_column_pitch = 4 * arguments.output_scale_stride,
                                   .rows = tile.end_row,
                                   .k = arguments.weight.n / 2,
                                   .aligned = true};
    const int k = tile.first_channel / 2 + threadIdx.x % kRuns * kRun;
    sync_consumers<kThreads>();
#pragma unroll 2
    for (int first = tile.first_row; first < tile.first_row + tile.width;
         first += kThreads / kRuns) {
      const int row = first + threadIdx.x / kRuns;
      const uint8_t* start =
          shared_pointer<uint8_t>(tile.staged_at<kTiling.staged_pitch()>(row, tile.first_channel));
      const Run<typename Terms::Output> run(blocks, row, k, start - tile.first_channel);
      quantize_run<StoredFormat::FP8Block>(blocks, run, 1);
    }
  }
};

}  // namespace sluice::device
