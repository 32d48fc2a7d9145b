#pragma once

#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

/// Producer and consumers each walk the same tiles with one of these.
template <Tiling kTiling>
struct DenseScheduler {
  static constexpr int kRows = kTiling.rows;
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kSlices = kTiling.slices;

  const GemmArguments& arguments;
  int index = blockIdx.x / kCluster;
  bool started = false;

  /// Whether the other block of a pair has a tile beside this one's latest.
  [[nodiscard]] bool has_partner() const {
    return ((index - int(gridDim.x)) ^ 1) < arguments.work.count;
  }

  /// next() for a loader, which also needs to know whether that tile has the same channels.
  __forceinline__ bool next_to_load(Tile& tile) {
    DenseScheduler partner{arguments, index ^ 1, true};
    if (!next(tile)) return false;
    if constexpr (kTiling.multicasts) {
      Tile other;
      tile.shares_weights = partner.next(other) && other.first_channel == tile.first_channel;
    }
    return true;
  }

  /// The first call always gives a tile: a block that has none does not ask.
  __forceinline__ bool next(Tile& tile) {
    const DenseWork& work = arguments.work;
    // The split-K reduction overwrites the stages, so a block that has one ends there.
    if (started && (kTiling.k_splits() > 1 || index >= work.count)) return false;
    started = true;
    if (kSlices == 1 || index < work.whole) {
      place(tile, index);
      tile.width = kRows;
    } else if (index < work.first_narrow) {
      place(tile, work.whole + (index - work.whole) / work.slices);
      tile.width = kRows / work.slices;
      tile.first_row += (index - work.whole) % work.slices * tile.width;
    } else {
      tile.first_channel = (index - work.first_narrow) * kTiling.channels();
      tile.first_row = work.row_tiles * kRows;
      tile.width = arguments.rows - tile.first_row <= kRows / kSlices ? kRows / kSlices : kRows / 2;
    }
    const int stages = divide_up(arguments.weight.chunks, kTiling.chunks());
    const int rank = blockIdx.x % kCluster;
    tile.first_chunk = stages * rank / kCluster * kTiling.chunks();
    tile.stages = stages * (rank + 1) / kCluster - stages * rank / kCluster;
    tile.end_row = arguments.rows;
    tile.is_only = arguments.rows <= kRows;
    index += gridDim.x;
    return true;
  }

  void place(Tile& tile, int number) const {
    place_in_bands<kTiling>(tile, number, arguments.work.channel_tiles, arguments.work.row_tiles);
  }
};

}  // namespace sluice::device
