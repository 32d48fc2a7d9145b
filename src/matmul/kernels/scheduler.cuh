#pragma once

#include "matmul/kernels/arguments.cuh"
#include "matmul/kernels/tiling.cuh"

namespace sluice::device {

/// A block's next piece of the output, and its part of K.
struct Tile {
  int first_channel;
  int first_row;
  int width;  ///< Rows that are loaded and multiplied; some may lie past the input's end.
  int first_chunk;
  int stages;
};

/// Producer and consumers each walk the same tiles with one of these.
template <Tiling kTiling>
class DenseScheduler {
 public:
  explicit DenseScheduler(const ProductArguments& arguments) : arguments_(arguments) {}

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
    index_ += gridDim.x;
    return true;
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChannels = kTiling.channels();
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kPieces = kTiling.pieces;
  /// A band of rows stays in L2 while the weight passes by.
  static constexpr int kBandTiles = divide_up(1024, kRows);

  void place(Tile& tile, int index) const {
    const DenseWork& work = arguments_.work;
    tile.first_channel = index * kChannels;
    tile.first_row = 0;
    if (work.row_tiles == 1) return;
    const int band = index / work.channel_tiles / kBandTiles;
    const int within = index - band * kBandTiles * work.channel_tiles;
    const int height = min(kBandTiles, work.row_tiles - band * kBandTiles);
    tile.first_channel = within / height * kChannels;
    tile.first_row = (band * kBandTiles + within % height) * kRows;
  }

  const ProductArguments& arguments_;
  int index_ = blockIdx.x / kCluster;
  bool started_ = false;
};

}  // namespace sluice::device
