#pragma once

// Of the kernel that decodes short sequences of a latent cache. Read by the host and by kernels.

#include "ops/attention/kernels/arguments.cuh"

namespace sluice::device::attention {

/// The heads of a cluster, which are the columns of one MMA.
constexpr int kLatentPack = 8;
constexpr int kMostLatentCluster = 16;
/// A block holds all of its tiles at once. A cluster shares one GPC's path to L2, so with more,
/// stream-K gains more from the other GPCs than it loses by its merge.
constexpr int kMostLatentTiles = 8;
/// Of a LatentStorage, before its tiles.
constexpr int kLatentScratchBytes = 58 << 10;

struct LatentDecodeArguments {
  Arguments attention;
  int cluster;  ///< A power of two, from 4.
};

}  // namespace sluice::device::attention
