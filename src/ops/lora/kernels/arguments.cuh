#pragma once

// Read by the host and by the kernels. Strides count elements.

#include "device/faults.cuh"
#include "device/vectors.cuh"

namespace sluice::device::lora {

constexpr int kMostParts = 8;
constexpr int kMostRank = 128;
constexpr int kRankUnit = 8;
/// Tokens are grouped by adapter within windows of this many, a lane for each.
constexpr int kWindow = kWarpSize;
/// Adapters' rows are the A operand of mma.sync, and tokens the B operand.
constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;

/// Which adapter each token has.
struct Assignment {
  Indices adapters;
  const int* ranks;  ///< Null if every slot has the pool's.
  FaultRecord* faults;
  int tokens;
  int slots;
  int pool_rank;

  [[nodiscard]] constexpr bool has_slot(int id) const { return id >= 0 && id < slots; }
  [[nodiscard]] constexpr bool allows_rank(int rank) const {
    return rank >= 0 && rank <= pool_rank && rank % kRankUnit == 0;
  }
};

/// [tokens, parts, rank]: what the shrink writes and the expand reads.
struct Shrunk {
  uint16_t* data;
  int64_t token_stride;
  int64_t part_stride;
};

/// A warp takes K in steps of this many values.
constexpr int kStepColumns = 32;
constexpr int kMostCluster = 8;

struct ShrinkTiling {
  int row_tiles;
  int token_tiles;
  int warps;  ///< They split K, and so do the blocks of a cluster.
  int depth;  ///< Steps whose loads are in flight together.
  bool has_clusters;
};

struct ShrinkArguments {
  Assignment assignment;
  const uint16_t* input;
  int64_t input_stride;
  const uint16_t* a;
  int64_t slot_stride;
  int64_t part_stride;
  int64_t row_stride;
  const float* scales;
  Shrunk output;
  int k;
  int parts;
  int cluster;
  int warp_steps;
};

constexpr int kExpandWarps = 4;
/// A warp takes a chunk of this many columns, and for gates in halves their partners too.
constexpr int kChunkColumns = 64;

struct ExpandArguments {
  Assignment assignment;
  Shrunk input;
  const uint16_t* b;
  int64_t slot_stride;
  int64_t row_stride;
  const uint16_t* base;
  int64_t base_stride;
  uint16_t* output;
  int64_t output_stride;
  /// No chunk spans two parts. Gates in halves count as one part, and their partners as none.
  int widths[kMostParts];
  int partner_part;
  float limit;
  bool skips_plain_tokens;  ///< Those with no adapter are already in place.
};

}  // namespace sluice::device::lora
