#pragma once

#include "attention/kernels/shared_storage.cuh"
#include "ops/attention/kernels/arguments.cuh"

namespace sluice::device::attention {

/// Four columns of a row, with that row's reference and sum.
struct alignas(16) PartialQuad {
  float4 accum[1];
  RowStatistics statistics;
};

/// A block's shared memory. Queries and tiles are laid out as in SharedMemory.
template <Tiling kTiling, int kPack>
struct AppendStorage {
  static constexpr int kWarps = kTiling.warps_keys;
  static constexpr int kTileBytes = kTiling.tile_bytes(0) / kWarps;

  uint8_t queries[kTiling.query_bytes()];
  /// Keys, then values. At the end, a warp's first stage holds its accumulators.
  uint8_t tiles[kWarps][kTiling.stages][2][kTileBytes];
  uint4 new_token[2][kTiling.head_dim / 8];  ///< Its key and its value.
  /// This block's share of the output, from each block of the cluster.
  PartialQuad inbox[kPack * kTiling.value_dim / 4];
  RowStatistics statistics[kWarps][kMostAppendPack];
  uint64_t landed[kWarps][kTiling.stages];  ///< mbarriers, as is the next.
  uint64_t received;

  static AppendStorage& get() {
    static_assert(sizeof(AppendStorage) <= append_shared_bytes(kTiling, kPack));
    return *shared_pointer<AppendStorage>(shared_base());
  }
};

}  // namespace sluice::device::attention
