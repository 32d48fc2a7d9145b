#pragma once

// The packed form of a weight. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device {

/// A packed tile is 16 channels by one chunk of K, in the order that tensor cores take A: 16 bytes
/// of codes for each lane, then the scales. Rows g and g + 8 of A are channels 2g and 2g + 1, so
/// that a lane's sums are neighbours in the output.
constexpr int kTileChannels = 16;
constexpr int kChunk = 64;
constexpr int kStepsPerChunk = kChunk / 16;
constexpr int kTileCodeBytes = kTileChannels * kChunk / 2;

constexpr int packed_tile_bytes(int scale_block) {
  return kTileCodeBytes + kTileChannels * kChunk / scale_block;
}

struct PackedMatrix {
  /// [chunk][tile], padded with zeros.
  uint8_t* tiles;
  /// What each channel's sum is multiplied by; NaN if one of its scales is. A sign bit marks a wide
  /// channel, whose scales lie too far apart for the activation type and are stored as they came.
  float* factors;
  /// How many channels are wide, then which.
  int* wide;
  int n;
  int k;

  [[nodiscard]] constexpr int tile_count() const { return divide_up(n, kTileChannels); }
  [[nodiscard]] constexpr int chunk_count() const { return divide_up(k, kChunk); }
  [[nodiscard]] constexpr int64_t tile_index(int tile, int chunk) const {
    return int64_t{chunk} * tile_count() + tile;
  }
};

}  // namespace sluice::device
