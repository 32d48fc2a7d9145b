#pragma once

// Of the kernel that appends and decodes in one launch. Read by the host and by kernels.

#include "attention/kernels/arguments.cuh"
#include "ops/cache/kernels/arguments.cuh"

namespace sluice::device::attention {

/// A warp's tile is one TMA box.
constexpr int kAppendKeys = 16;
/// A lane has each new token's slot.
constexpr int kMostAppended = kWarpSize;
constexpr int kMostAppendPack = 8;
constexpr int kMostAppendCluster = 8;

struct AppendArguments {
  Arguments attention;
  cache::WriteArguments write;
  int cluster;  ///< A power of two.
};

/// Holds an AppendStorage.
constexpr int append_shared_bytes(const Tiling& tiling, int pack) {
  return tiling.query_bytes() + tiling.stages * tiling.stage_bytes() + 4 * tiling.head_dim +
         8 * pack * tiling.value_dim + 1024;
}

}  // namespace sluice::device::attention
