#pragma once

// The RMS norm over all heads of a token's queries or keys.

#include "device/block.cuh"
#include "ops/cache/kernels/elements.cuh"

namespace sluice::device::cache {

/// 1 / rms, as two factors that each fit fp32.
struct RowScale {
  float unit = 1;
  float factor = 1;
};

/// By a whole block. When it returns, all threads have read the row, so they may overwrite it.
template <int kHeadDim, class Element>
RowScale measure_row(const Heads& input, int token, int heads, float epsilon) {
  constexpr int kRun = 8;
  constexpr int kRuns = kHeadDim / kRun;
  const auto mean_square = [&](float unit) SLUICE_INLINE {
    float squares = 0;
    // A thread most often has two runs, which should be in flight together.
#pragma unroll 1
    for (int first = threadIdx.x; first < heads * kRuns; first += 2 * blockDim.x) {
      Values<Element, kRun> runs[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int run = first + i * blockDim.x;
        if (run >= heads * kRuns) continue;
        runs[i] = reinterpret_cast<const Values<Element, kRun>*>(
            input.at(0, token, run / kRuns))[run % kRuns];
      }
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        const float value = Element::to_float(runs[i / kRun].bits[i % kRun]) * unit;
        squares = fmaf(value, value, squares);
      }
    }
    return block_sum<kMostRowThreads>(squares) * __fdividef(1, heads * kHeadDim) +
           epsilon * unit * unit;
  };
  float unit = 1;
  float mean = mean_square(1);
  // The squares have left fp32's range, in every thread alike.
  if (mean > 0x1p100f || mean < 0x1p-100f) {
    unit = mean > 1 ? 0x1p-80f : 0x1p90f;
    __syncthreads();
    mean = mean_square(unit);
  }
  return {unit, rsqrtf(mean)};
}

}  // namespace sluice::device::cache
