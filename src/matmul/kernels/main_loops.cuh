#pragma once

// The consumers' loops over K. Weights are the A operand, decoded in registers; rows of the input
// are the columns of B. sums[tile][4 * group + i] belongs to rows 8 * group and up.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/unroll.cuh"
#include "matmul/kernels/ring.cuh"

namespace sluice::device {

/// Which tiles and chunks of a stage are a consumer warp's.
template <Tiling kTiling>
struct WarpPlace {
  static constexpr int kTiles = kTiling.tiles_per_warp;
  static constexpr int kChunks = kTiling.chunks_per_warp;
  static constexpr int kBlockTiles = kTiling.tiles();

  explicit WarpPlace(uint32_t warp)
      : along_n(warp % kTiling.warps_n),
        along_k(kTiling.warps_k > 1 ? warp / kTiling.warps_n : 0) {}

  [[nodiscard]] int first_input_row(int chunk) const {
    return (along_k * kChunks + chunk) * kTiling.rows;
  }
  [[nodiscard]] const uint8_t* weights(const Ring<kTiling>& ring, int chunk, int tile) const {
    const int index = (along_k * kChunks + chunk) * kBlockTiles + along_n * kTiles + tile;
    return shared_pointer<uint8_t>(ring.weights() + index * kTiling.tile_bytes);
  }

  const int along_n;
  const int along_k;
};

template <class Format, Tiling kTiling, int kTiles, int kSums>
__forceinline__ void multiply_by_warps(float (&sums)[kTiles][kSums], Ring<kTiling>& ring,
                                       WarpPlace<kTiling> place, int stages) {
  constexpr int kGroups = kSums / 4;
  const int lane = lane_index();
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    ring.wait_until_full();
#pragma unroll
    for (int chunk = 0; chunk < kTiling.chunks_per_warp; ++chunk) {
      uint32_t b[kGroups][2 * kStepsPerChunk];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // With fewer than 8 rows the others repeat them, and their sums are never stored.
        const uint32_t row = place.first_input_row(chunk) + 8 * group + lane % 8 % kTiling.rows;
        load_matrices(b[group], ring.inputs() + swizzled_offset(row, lane / 8));
        load_matrices(b[group] + 4, ring.inputs() + swizzled_offset(row, 4 + lane / 8));
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto share = Format::load(place.weights(ring, chunk, tile), lane);
#pragma unroll
        for (int step = 0; step < kStepsPerChunk; ++step) {
          uint32_t a[4];
          Format::decode(share, step, a);
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            warp_mma<typename Format::Element>(sums[tile] + 4 * group, a, b[group] + 2 * step);
          }
        }
      }
    }
    ring.release();
    ring.advance();
  }
}

/// Each batch of products runs while the next is decoded into the other of two sets of registers.
template <class Format, Tiling kTiling, int kTiles, int kSums>
__forceinline__ void multiply_by_warpgroups(float (&sums)[kTiles][kSums], Ring<kTiling>& ring,
                                            WarpPlace<kTiling> place, int stages) {
  constexpr int kBatchSteps = kTiling.batch_steps();
  constexpr int kBatches = kTiling.chunks_per_warp * kStepsPerChunk / kBatchSteps;
  static_assert(kBatches % 2 == 0, "a stage must start on the first set");
  const int lane = lane_index();
  uint32_t a[2][kBatchSteps][kTiles][4];
  typename Format::Share shares[kTiles];
  const auto load = [&](int chunk) {
    unroll<kTiles>(
        [&](auto tile) { shares[tile] = Format::load(place.weights(ring, chunk, tile), lane); });
  };
  Ring<kTiling> previous = ring;
  pin(sums);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    ring.wait_until_full();
    load(0);
    const uint64_t inputs =
        swizzled_descriptor(ring.inputs() + place.first_input_row(0) * Tiling::kRowBytes);
    unroll<kBatches>([&](auto index) {
      const int chunk = index * kBatchSteps / kStepsPerChunk;
      const int first_step = index * kBatchSteps % kStepsPerChunk;
      auto& set = a[index % 2];
      unroll<kBatchSteps * kTiles>([&](auto i) {
        Format::decode(shares[i % kTiles], first_step + i / kTiles, set[i / kTiles][i % kTiles]);
      });
      pin(set);
      // Issuing products stalls the warp, which hides the time that these loads take.
      if (index < kBatches - 1 && first_step + kBatchSteps == kStepsPerChunk) load(chunk + 1);
      warpgroup_fence();
      unroll<kBatchSteps * kTiles>([&](auto i) {
        const int offset =
            chunk * kTiling.rows * Tiling::kRowBytes + (first_step + i / kTiles) * 32;
        warpgroup_mma<typename Format::Element, 2 * kSums>(
            sums[i % kTiles], set[i / kTiles][i % kTiles], inputs + offset / 16);
      });
      warpgroup_commit();
      warpgroup_wait<1>();
      if (index == 0) previous.release(stage > 0);
    });
    previous = ring;
    ring.advance();
  }
  warpgroup_wait<0>();
  pin(sums);
  previous.release(stages > 0);
}

}  // namespace sluice::device
