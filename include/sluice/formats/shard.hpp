#pragma once

// One rank's share of a model's weights. Shares are views, so only their own bytes are ever read.

#include "sluice/formats/checkpoint.hpp"

namespace sluice {

struct Shard {
  int rank = 0;
  int ranks = 1;
  /// Shares start on multiples of this: a head's size, say, or a block of scales. Matrices that are
  /// cut along the same dimension, as one's rows and the next one's columns, take the same value.
  int64_t multiple = 1;
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const Range&) const = default;
};

/// The rank's run of `count` things. Earlier ranks take one multiple more where they do not divide
/// evenly, and the last takes what is left of one. Every rank must get some.
Range shard_range(int64_t count, const Shard& shard);

/// Output channels. The ranks' GEMMs lie side by side in the whole one.
MatrixView shard_rows(const MatrixView& matrix, const Shard& shard);

/// Input columns. The ranks' GEMMs, each with its columns of the input, add up to the whole one.
MatrixView shard_columns(const MatrixView& matrix, const Shard& shard);

/// The experts of a bank that shard_range() gives the rank.
std::vector<MatrixView> shard_experts(const Checkpoint& checkpoint, std::string_view bank,
                                      const Shard& shard);

}  // namespace sluice
