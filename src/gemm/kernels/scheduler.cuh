#pragma once

#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

/// Producer and consumers each walk the same tiles with one of these.
template <Tiling kTiling>
class DenseScheduler {
 public:
  explicit DenseScheduler(const GemmArguments& arguments) : arguments_(arguments) {}

  /// The first call always gives a tile: the grid is no larger than the work.
  __forceinline__ bool next(Tile& tile) {
    const DenseWork& work = arguments_.work;
    // Partial sums are exchanged over the ring, so a block that has them ends there.
    if (started_ && (kTiling.parts() > 1 || index_ >= work.count)) return false;
    started_ = true;
    if (kPieces == 1 || index_ < work.whole) {
      place(tile, index_);
      tile.width = kRows;
    } else if (index_ < work.first_narrow) {
      place(tile, work.whole + (index_ - work.whole) / work.pieces);
      tile.width = kRows / work.pieces;
      tile.first_row += (index_ - work.whole) % work.pieces * tile.width;
    } else {
      tile.first_channel = (index_ - work.first_narrow) * kChannels;
      tile.first_row = work.row_tiles * kRows;
      tile.width =
          arguments_.rows - tile.first_row <= kRows / kPieces ? kRows / kPieces : kRows / 2;
    }
    const int stages = divide_up(arguments_.weight.chunks, kChunks);
    const int rank = blockIdx.x % kCluster;
    tile.first_chunk = stages * rank / kCluster * kChunks;
    tile.stages = stages * (rank + 1) / kCluster - stages * rank / kCluster;
    tile.end_row = arguments_.rows;
    tile.is_only = arguments_.rows <= kRows;
    index_ += gridDim.x;
    return true;
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChannels = kTiling.channels();
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kPieces = kTiling.pieces;

  void place(Tile& tile, int index) const {
    place_in_bands<kTiling>(tile, index, arguments_.work.channel_tiles, arguments_.work.row_tiles);
  }

  const GemmArguments& arguments_;
  int index_ = blockIdx.x / kCluster;
  bool started_ = false;
};

}  // namespace sluice::device
