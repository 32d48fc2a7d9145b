#pragma once

// The consumers' loop over K for 4-bit weights on FP8 wgmma. A run is the steps of one tile that
// are summed before they are promoted. Steps are dequantised while those before them are
// multiplied, and while one warpgroup promotes, another multiplies.

#include "device/unroll.cuh"
#include "gemm/kernels/promote.cuh"

namespace sluice::device {

template <class Format, Tiling kTiling, int kTiles, int kAccums>
__forceinline__ void multiply_w4a8(float (&accum)[kTiles][kAccums], auto& pipeline,
                                   WarpPlace<kTiling> place, int stages) {
  using Share = typename Format::Share;
  constexpr int kStageSteps = kTiling.chunks_per_warp * kStepsPerChunk;
  constexpr int kSteps =
      Format::kPromotedSteps < kStageSteps ? Format::kPromotedSteps : kStageSteps;
  constexpr int kRuns = kStageSteps / kSteps * kTiles;
  constexpr int kBatch = kSteps > 1 ? 2 : 1;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    pipeline.wait_until_full();
    Share share = place.template load<Share>(pipeline, 0, 0);
    const uint64_t inputs = place.input_descriptor(pipeline);
    unroll<kRuns>([&](auto run) SLUICE_INLINE {
      const int tile = run % kTiles;
      float fresh[kAccums];
      uint32_t a[kStepsPerChunk][4];
      float2 scales;
      unroll<kSteps / kBatch>([&](auto batch) SLUICE_INLINE {
        const int first = run / kTiles * kSteps + batch * kBatch;
        const int chunk = first / kStepsPerChunk, step = first % kStepsPerChunk;
        if constexpr (batch * kBatch >= kStepsPerChunk)
          warpgroup_wait<1>();  // Frees its registers.
        unroll<kBatch>([&](auto i) {
          Format::dequantize(share, step + i, a[step + i]);
          pin(a[step + i]);
        });
        scales = late_scales<Format>(share, step);

        const int next_run = run + (batch + 1) * kBatch / kSteps;
        const int next_chunk =
            (next_run / kTiles * kSteps + (batch + 1) * kBatch % kSteps) / kStepsPerChunk;
        if (next_run < kRuns && (next_run % kTiles != tile || next_chunk != chunk))
          share = place.template load<Share>(pipeline, next_chunk, next_run % kTiles);

        warpgroup_fence();
        unroll<kBatch>([&](auto i) {
          wgmma_rs<2 * kAccums>(fresh, a[step + i],
                                inputs + chunk * kTiling.rows * kChunkBytes / 16 + 2 * (step + i),
                                batch + i > 0);
        });
        warpgroup_commit();
      });
      warpgroup_wait<0>();
      pin(fresh);
      if constexpr (run + 1 == kRuns) pipeline.release();
      promote(accum[tile], fresh, scales);
    });
    pipeline.advance();
  }
}

}  // namespace sluice::device
