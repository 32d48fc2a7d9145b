#pragma once

// The consumers' loops over K. Weights are the A operand; rows of the input are the columns of B.
// sums[tile][4 * group + i] belongs to rows 8 * group and up.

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
  /// A warpgroup that reads its tiles from shared memory needs four in a row.
  static constexpr int kTileSpacing =
      kTiling.engine == Engine::Warpgroup && kTiling.tile.is_plain() ? 4 : 1;

  explicit WarpPlace(uint32_t warp)
      : along_n(warp % kTiling.warps_n),
        along_k(kTiling.warps_k > 1 ? warp / kTiling.warps_n : 0) {}

  [[nodiscard]] int chunk_in_stage(int chunk) const { return along_k * kChunks + chunk; }
  [[nodiscard]] int tile_in_block(int tile) const {
    return along_n / kTileSpacing * kTileSpacing * kTiles + along_n % kTileSpacing +
           tile * kTileSpacing;
  }
  [[nodiscard]] int first_input_row(int chunk) const {
    return chunk_in_stage(chunk) * kTiling.rows;
  }
  [[nodiscard]] uint32_t weight_offset(int chunk, int tile) const {
    return (chunk_in_stage(chunk) * kBlockTiles + tile_in_block(tile)) * kTiling.tile.bytes;
  }
  [[nodiscard]] uint64_t input_descriptor(const Ring<kTiling>& ring) const {
    return swizzled_descriptor(ring.inputs() + first_input_row(0) * kChunkBytes);
  }
  /// Of the warpgroup's plain tiles.
  [[nodiscard]] uint64_t weight_descriptor(const Ring<kTiling>& ring) const {
    return swizzled_descriptor(ring.weights() + weight_offset(0, 0) -
                               along_n % 4 * kPlainTileBytes);
  }
  template <class Share>
  [[nodiscard]] Share load(const Ring<kTiling>& ring, int chunk, int tile) const {
    static_assert(Share::kTileBytes == kTiling.tile.bytes);
    return Share::load(shared_pointer<uint8_t>(ring.weights() + weight_offset(chunk, tile)),
                       lane_index());
  }

  const int along_n;
  const int along_k;
};

/// Adds one chunk's sums of a tile to the running ones.
template <bool kGated, Tiling kTiling, int kSums>
__forceinline__ void promote(float (&sums)[kSums], const float (&fresh)[kSums],
                             const Ring<kTiling>& ring, WarpPlace<kTiling> place, int chunk,
                             int tile) {
  const auto scales = [](uint32_t address) {
    return kTiling.tile.has_block_scales ? *shared_pointer<float2>(address) : float2{1, 1};
  };
  const int at = place.chunk_in_stage(chunk);
  const float2 channels = scales(ring.tile_scales(at, place.tile_in_block(tile)));
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float2 rows = scales(ring.row_scale(at, i / 4 * 8 + lane_index() % 4 * 2));
    const float channel = kGated && i % 4 >= 2 ? channels.y : channels.x;
    sums[i] = fmaf(fresh[i], channel * (i % 2 == 0 ? rows.x : rows.y), sums[i]);
  }
}

template <class Format, bool kGated, Tiling kTiling, int kTiles, int kSums>
__forceinline__ void multiply_by_warps(float (&sums)[kTiles][kSums], Ring<kTiling>& ring,
                                       WarpPlace<kTiling> place, int stages) {
  constexpr int kGroups = kSums / 4;
  constexpr bool kScalesSums = kGroups <= 2 && requires { requires Format::kScalesSums; };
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
        const auto share = place.template load<typename Format::Share>(ring, chunk, tile);
        float fresh[kSums] = {};
        float* target = kTiling.tile.promotes || kScalesSums ? fresh : sums[tile];
#pragma unroll
        for (int step = 0; step < kStepsPerChunk; ++step) {
          uint32_t a[4];
          if constexpr (kScalesSums) {
            unroll<4>([&](auto pair) { a[pair] = Format::unpack(share, step, pair); });
          } else {
            Format::decode(share, step, a);
          }
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            warp_mma<typename Format::Element>(target + 4 * group, a, b[group] + 2 * step);
          }
        }
        if constexpr (kScalesSums) {
          const uint32_t scales = Format::scale_pair(share.scales.words, 0);
          unroll<kSums>([&](auto i) {
            sums[tile][i] += fresh[i] * Format::Element::to_float(scales >> i / 2 % 2 * 16);
          });
        }
        if constexpr (kTiling.tile.promotes) {
          promote<kGated>(sums[tile], fresh, ring, place, chunk, tile);
        }
      }
    }
    ring.release();
    ring.advance();
  }
}

/// Each batch of products runs while the next is decoded into the other of two sets of registers.
template <class Format, Tiling kTiling, int kTiles, int kSums>
__forceinline__ void multiply_decoded(float (&sums)[kTiles][kSums], Ring<kTiling>& ring,
                                      WarpPlace<kTiling> place, int stages) {
  constexpr int kBatchSteps = kTiling.batch_steps();
  constexpr int kBatches = kTiling.chunks_per_warp * kStepsPerChunk / kBatchSteps;
  static_assert(kBatches % 2 == 0, "a stage must start on the first set");
  uint32_t a[2][kBatchSteps][kTiles][4];
  typename Format::Share shares[kTiles];
  const auto load = [&](int chunk) {
    unroll<kTiles>([&](auto tile) {
      shares[tile] = place.template load<typename Format::Share>(ring, chunk, tile);
    });
  };
  Ring<kTiling> previous = ring;
  pin(sums);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    ring.wait_until_full();
    load(0);
    const uint64_t inputs = place.input_descriptor(ring);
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
        const int offset = chunk * kTiling.rows * kChunkBytes + (first_step + i / kTiles) * 32;
        warpgroup_mma<2 * kSums, const uint32_t*>(sums[i % kTiles], set[i / kTiles][i % kTiles],
                                                  inputs + offset / 16);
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

/// Starts the product of one chunk, whose operands are in shared memory, into new sums.
template <int kSums>
__forceinline__ void multiply_chunk(float (&fresh)[kSums], uint64_t a, uint64_t b) {
  warpgroup_fence();
  unroll<kStepsPerChunk>(
      [&](auto step) { warpgroup_mma<2 * kSums>(fresh, a + 2 * step, b + 2 * step, step > 0); });
  warpgroup_commit();
}

/// wgmma with both operands in shared memory. While one warpgroup promotes, another multiplies.
template <bool kGated, Tiling kTiling, int kTiles, int kSums>
__forceinline__ void multiply_plain(float (&sums)[kTiles][kSums], Ring<kTiling>& ring,
                                    WarpPlace<kTiling> place, int stages) {
  constexpr bool kPromotes = kTiling.tile.promotes;
  Ring<kTiling> previous = ring;
  pin(sums);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    ring.wait_until_full();
    const uint64_t inputs = place.input_descriptor(ring);
    const uint64_t weights = place.weight_descriptor(ring);
    unroll<kTiling.chunks_per_warp * kTiles>([&](auto index) SLUICE_INLINE {
      const int chunk = index / kTiles;
      const int tile = index % kTiles;
      const uint64_t a = weights + (chunk * place.kBlockTiles + 4 * tile) * kPlainTileBytes / 16;
      const uint64_t b = inputs + chunk * kTiling.rows * kChunkBytes / 16;
      if constexpr (kPromotes) {
        float fresh[kSums];
        multiply_chunk(fresh, a, b);
        warpgroup_wait<0>();
        pin(fresh);
        promote<kGated>(sums[tile], fresh, ring, place, chunk, tile);
      } else {
        if (index == 0) warpgroup_fence();
        unroll<kStepsPerChunk>(
            [&](auto step) { warpgroup_mma<2 * kSums>(sums[tile], a + 2 * step, b + 2 * step); });
      }
    });
    if constexpr (kPromotes) {
      ring.release();
    } else {
      warpgroup_commit();
      warpgroup_wait<1>();
      previous.release(stage > 0);
      previous = ring;
    }
    ring.advance();
  }
  if constexpr (!kPromotes) {
    warpgroup_wait<0>();
    pin(sums);
    previous.release(stages > 0);
  }
}

}  // namespace sluice::device
