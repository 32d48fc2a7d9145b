#pragma once

#include "device/sync.cuh"
#include "gemm/kernels/tiling.cuh"

namespace sluice::device {

/// A block's next tile of the output, and its split of K.
struct Tile {
  int first_channel;
  int first_row;
  int end_row;  ///< Of the input, or of the tile's group.
  int width;    ///< Rows that are loaded and multiplied; some may lie past the end.
  int first_chunk;
  int stages;
  bool is_only;                 ///< No other tile reads its weights.
  bool shares_weights = false;  ///< With the other block of a pair, by multicast.

  // The rest is for grouped GEMMs.
  int matrix = 0;
  int scale_shift = 0;  ///< From a row of the input to its row of swizzled scales.
  uint32_t sources = 0;
  uint32_t row_scales = 0;
  uint32_t staged = 0;

  /// For a row before the end, counted from the tile's first.
  [[nodiscard]] int& source(int row) const { return shared_pointer<int>(sources)[row]; }
  [[nodiscard]] float& row_scale(int row) const { return shared_pointer<float>(row_scales)[row]; }
  /// Where the output of that row and channel of the whole GEMM is staged.
  template <int kPitch, int kChannelsPerOutput = 1>
  [[nodiscard]] uint32_t staged_at(int row, int channel) const {
    return staged + (row - first_row) * kPitch + 2 / kChannelsPerOutput * (channel - first_channel);
  }
};

/// Orders the tiles of a matrix so that a band of rows stays in L2 while the weight passes by.
template <Tiling kTiling>
void place_in_bands(Tile& tile, int index, int channel_tiles, int row_tiles) {
  constexpr int kBandTiles = divide_up(1024, kTiling.rows);
  constexpr int kChannels = kTiling.channels();
  tile.first_channel = index * kChannels;
  tile.first_row = 0;
  if (row_tiles == 1) return;
  const int band = index / channel_tiles / kBandTiles;
  const int within = index - band * kBandTiles * channel_tiles;
  const int height = min(kBandTiles, row_tiles - band * kBandTiles);
  tile.first_channel = within / height * kChannels;
  tile.first_row = (band * kBandTiles + within % height) * kTiling.rows;
}

}  // namespace sluice::device
