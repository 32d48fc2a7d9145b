#pragma once

// The consumers' loops over K with wgmma.

#include "device/unroll.cuh"
#include "gemm/kernels/promote.cuh"

namespace sluice::device {

/// Each batch of wgmmas runs while the next is dequantised into the other of two sets of registers.
template <class Format, Tiling kTiling, int kTiles, int kAccums>
__forceinline__ void multiply_dequantized(float (&accum)[kTiles][kAccums], auto& pipeline,
                                          WarpPlace<kTiling> place, int stages) {
  constexpr int kBatchSteps = kTiling.batch_steps();
  constexpr int kBatches = kTiling.chunks_per_warp * kStepsPerChunk / kBatchSteps;
  constexpr bool kDrains = kTiling.drains();
  static_assert(kBatches % 2 == 0, "a stage must start on the first set");
  uint32_t a[2][kBatchSteps][kTiles][4];
  typename Format::Share shares[kTiles];
  const auto load = [&](int chunk) {
    unroll<kTiles>([&](auto tile) {
      shares[tile] = place.template load<typename Format::Share>(pipeline, chunk, tile);
    });
  };
  auto previous = pipeline;
  pin(accum);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    pipeline.wait_until_full();
    load(0);
    const uint64_t inputs = place.input_descriptor(pipeline);
    unroll<kBatches>([&](auto index) {
      const int chunk = index * kBatchSteps / kStepsPerChunk;
      const int first_step = index * kBatchSteps % kStepsPerChunk;
      auto& set = a[index % 2];
      unroll<kBatchSteps * kTiles>([&](auto i) {
        Format::dequantize(shares[i % kTiles], first_step + i / kTiles,
                           set[i / kTiles][i % kTiles]);
      });
      pin(set);
      // Issuing wgmmas stalls the warp, which hides the time that these loads take.
      if (index < kBatches - 1 && first_step + kBatchSteps == kStepsPerChunk) load(chunk + 1);
      warpgroup_fence();
      unroll<kBatchSteps * kTiles>([&](auto i) {
        const int offset = chunk * kTiling.rows * kChunkBytes + (first_step + i / kTiles) * 32;
        wgmma_rs<2 * kAccums>(accum[i % kTiles], set[i / kTiles][i % kTiles], inputs + offset / 16);
      });
      warpgroup_commit();
      warpgroup_wait<1>();
      if (!kDrains && index == 0) previous.release(stage > 0);
    });
    if constexpr (kDrains) {
      warpgroup_wait<0>();
      pipeline.release();
    }
    previous = pipeline;
    pipeline.advance();
  }
  warpgroup_wait<0>();
  pin(accum);
  if (!kDrains) previous.release(stages > 0);
}

/// Starts the wgmmas of one chunk, whose operands are in shared memory, into new accumulators.
template <int kAccums>
__forceinline__ void multiply_chunk(float (&fresh)[kAccums], uint64_t a, uint64_t b) {
  warpgroup_fence();
  unroll<kStepsPerChunk>(
      [&](auto step) { wgmma_ss<2 * kAccums>(fresh, a + 2 * step, b + 2 * step, step > 0); });
  warpgroup_commit();
}

/// wgmma with both operands in shared memory. While one warpgroup promotes, another multiplies.
template <bool kGated, Tiling kTiling, int kTiles, int kAccums>
__forceinline__ void multiply_plain(float (&accum)[kTiles][kAccums], auto& pipeline,
                                    WarpPlace<kTiling> place, int stages) {
  constexpr bool kPromotes = kTiling.tile.promotes;
  auto previous = pipeline;
  pin(accum);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    pipeline.wait_until_full();
    const uint64_t inputs = place.input_descriptor(pipeline);
    const uint64_t weights = place.weight_descriptor(pipeline);
    unroll<kTiling.chunks_per_warp * kTiles>([&](auto index) SLUICE_INLINE {
      const int chunk = index / kTiles;
      const int tile = index % kTiles;
      const uint64_t a = weights + (chunk * place.kBlockTiles + 4 * tile) * kPlainTileBytes / 16;
      const uint64_t b = inputs + chunk * kTiling.rows * kChunkBytes / 16;
      if constexpr (kPromotes) {
        float fresh[kAccums];
        multiply_chunk(fresh, a, b);
        warpgroup_wait<0>();
        pin(fresh);
        promote<kGated>(accum[tile], fresh, pipeline, place, chunk, tile);
      } else {
        if (index == 0) warpgroup_fence();
        unroll<kStepsPerChunk>(
            [&](auto step) { wgmma_ss<2 * kAccums>(accum[tile], a + 2 * step, b + 2 * step); });
      }
    });
    if constexpr (kPromotes) {
      pipeline.release();
    } else {
      warpgroup_commit();
      warpgroup_wait<1>();
      previous.release(stage > 0);
      previous = pipeline;
    }
    pipeline.advance();
  }
  if constexpr (!kPromotes) {
    warpgroup_wait<0>();
    pin(accum);
    previous.release(stages > 0);
  }
}

}  // namespace sluice::device
