#pragma once

#include "weights/packed.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device {

/// A block packs 16 channels.
constexpr int kPackThreads = kTileChannels * kWarpSize;
constexpr int kMaxJoined = 8;

struct PackArguments {
  PackedMatrix packed;
  /// Their rows follow one another.
  StoredMatrix matrices[kMaxJoined];
  bool in_halves;
};

}  // namespace sluice::device
