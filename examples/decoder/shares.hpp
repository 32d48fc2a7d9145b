#pragma once

// How tensor parallelism divides a model. A rank has some heads of each attention layer, some inner
// channels of each MLP, and some experts. It has all of everything else.

#include "config.hpp"

namespace decoder {

/// The rank's rows of a matrix that has `width` of them for each head. With fewer heads than ranks,
/// neighbouring ranks have the same one.
sluice::Range rows_of_heads(int64_t heads, int64_t width, const sluice::Shard& shard);

/// The rank's inner channels of an MLP with these matrices.
sluice::Range inner_channels(const sluice::MatrixView& up, const sluice::MatrixView& down,
                             sluice::Shard shard);

/// With one rank's numbers of heads. Throws std::runtime_error if they cannot be divided.
Config config_of_one_rank(Config config, int ranks);

}  // namespace decoder
