#pragma once

// Four places where a kernel's rounding depends on its tiling, and what a batch-invariant kernel
// has there instead. The host sees to the order along K: see sum_order.hpp.

#include "device/warp.cuh"
#include "gemm/kernels/by_rows.cuh"

namespace sluice::device {

/// A short tile multiplies the same rounded weights as a tall one.
template <class Format>
struct AlwaysScalesCodes : Format {
  static constexpr bool kScalesAccumulators = false;
};

/// A long stage promotes as often as a short one.
template <class Format>
struct PromotesEachChunk : Format {
  static constexpr int kPromotedSteps = kStepsPerChunk;
};

/// A tiling by rows rounds once for alpha and the bias, as the others do.
template <class Terms>
struct FusesBias : Terms {};

template <class Terms, int kStagedPitch>
struct RowEpilogue<FusesBias<Terms>, kStagedPitch> {
  struct Rest : Terms {
    static float alpha(const GemmArguments&, const Tile&) { return 1; }
    static float bias_value(const GemmArguments&, uint32_t) { return -0.0f; }
  };

  const GemmArguments& arguments;
  const Tile tile;
  const int first_channel;
  const int warp;
  const float alpha = Terms::alpha(arguments, tile);

  template <int kTiles, int kSpacing = 1>
  __forceinline__ void store(int slot, int first_tile, const float* accum) const {
    float values[4 * kTiles];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int channel = first_channel + (first_tile + i / 4 * kSpacing) * kTileChannels + i % 4;
      const uint32_t bias = Terms::bias_bits(arguments, tile, min(channel, arguments.weight.n - 1));
      values[i] = fmaf(accum[i], alpha, Terms::bias_value(arguments, bias));
    }
    RowEpilogue<Rest, kStagedPitch>{arguments, tile, first_channel, warp}
        .template store<kTiles, kSpacing>(slot, first_tile, values);
  }
};

/// The sum of a normalised row's squares, in RmsNorm's order. There a thread has 16 values and a
/// warp 512, so here two lanes stand for one thread, and two rounds of a warp for one warp.
/// `value(round, i)` gives a lane's 8 values of each round.
template <Tiling kTiling, int kRounds>
__forceinline__ float sum_squares_as_rms_norm(const StagePipeline<kTiling>& pipeline, auto value) {
  constexpr int kWarps = kTiling.consumer_warps();
  constexpr int kHalves = divide_up(kTiling.row_bytes, 2 * 256);
  static_assert(kTiling.rows == 1 && kHalves < Tiling::kMostPartialSquares);
  float* halves =
      shared_pointer<float>(pipeline.base + SLUICE_OFFSET(SharedStorage<kTiling>, partial_squares));
  unroll<kRounds>([&](auto round) SLUICE_INLINE {
    float sums[2] = {};
    const auto add_own = [&] {
      unroll<8>([&](auto i) { sums[i % 2] = fmaf(value(round, i), value(round, i), sums[i % 2]); });
    };
    add_own();
    for (float& sum : sums) sum = __shfl_up_sync(kAllLanes, sum, 1);
    add_own();
    const float half = sum_over_lanes<kWarpSize>(lane_index() % 2 == 1 ? sums[0] + sums[1] : 0);
    const int index = round * kWarps + threadIdx.x / kWarpSize;
    if (lane_index() == 0 && index < kHalves) halves[index] = half;
  });
  sync_consumers<kTiling.consumer_threads()>();
  float sum = 0;
  unroll<divide_up(kHalves, 2)>([&](auto warp) {
    sum += halves[2 * warp] + (2 * warp + 1 < kHalves ? halves[2 * warp + 1] : 0);
  });
  return sum;
}

}  // namespace sluice::device
