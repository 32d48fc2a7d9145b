#pragma once

#include "attention/kernels/shared_storage.cuh"
#include "ops/attention/kernels/latent_arguments.cuh"

namespace sluice::device::attention {

/// A block's shared memory. The paddings spread a warp's accesses over all banks.
template <Tiling kTiling>
struct LatentStorage {
  static constexpr int kTileBytes = kTiling.tile_bytes(0);
  static constexpr int kKeys = kTiling.stages * kAppendKeys;

  /// What each chunk of the queries and keys adds to them.
  float scores[kTiling.chunks(0)][kLatentPack][kKeys + 4];
  uint16_t weights[kLatentPack][kKeys + 8];

  /// The accumulators of this block's groups of 16 columns, from each block of the cluster.
  float4 inbox[kTiling.value_dim / 16][kWarpSize];
  struct alignas(16) {
    RowStatistics row;
  } statistics[kMostLatentCluster][kLatentPack];

  // What the loader warp has found.
  Work work;
  int tile_count;
  uint32_t phases;

  uint64_t landed[1][kTiling.stages];  ///< mbarriers, as is the next.
  uint64_t received;
  /// A launch has only those that it can need.
  alignas(1024) uint8_t tiles[1][kTiling.stages][kTileBytes];

  static LatentStorage& get() {
    static_assert(sizeof(LatentStorage) <= kLatentScratchBytes + sizeof(tiles));
    return *shared_pointer<LatentStorage>(shared_base());
  }
};

}  // namespace sluice::device::attention
