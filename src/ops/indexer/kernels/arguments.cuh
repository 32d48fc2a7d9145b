#pragma once

// Read by the host's references and by kernels.

#include "attention/kernels/page_size.cuh"
#include "attention/kernels/sequences.cuh"
#include "ops/cache/kernels/arguments.cuh"

namespace sluice::device::indexer {

constexpr int kThreads = 128;
constexpr int kMostHeads = 128;
constexpr int kMostDim = 128;
constexpr int kTileKeys = 64;

struct Tiling {
  int heads;  ///< A multiple of 16, up to which they are padded with zeros.
  int dim;
  bool wgmma;
  bool has_long_pages;  ///< Of 16 keys or more.
  int window;           ///< The most tokens that a block has.
  int stages;

  /// Of 32 bytes along a key.
  [[nodiscard]] constexpr int steps() const { return dim > 64 ? 4 : 2; }
  /// A token's MMAs run during the ReLUs of the one before, which takes registers.
  [[nodiscard]] constexpr bool overlaps() const { return wgmma && stages == 1; }
  [[nodiscard]] constexpr int residents() const { return heads > 64 ? 2 : stages == 1 ? 3 : 4; }
  /// That a block takes, to repay its loading of the queries.
  [[nodiscard]] constexpr int least_tiles() const { return stages == 1 ? 2 : 1; }
  /// Codes and then scales, up to the alignment of the queries.
  [[nodiscard]] constexpr int ring_bytes() const {
    return divide_up(stages * kTileKeys * (kMostDim + 4), 1024) * 1024;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return ring_bytes() + window * heads * (kMostDim + 4);
  }
};

struct WriteArguments {
  /// Its parts are the queries, the keys, and the keys' scales.
  cache::WriteArguments common;
  const void* norm_bias;
  const void* weights;
  int64_t weight_stride;
  float* weights_output;
  int64_t weights_output_stride;
  FloatType bias_type;
  FloatType weight_type;
  float weight_factor;
};

struct ScoreArguments {
  attention::Batch batch;
  cache::Heads queries;
  cache::Heads keys;
  cache::Heads scales;
  const float* weights;
  int64_t weight_stride;
  const uint32_t* page_table;
  int64_t table_stride;
  float* scores;
  int64_t score_stride;
  int* lengths;
  int* sequences;
  uint32_t pages;
  attention::PageSize page_size;
  int heads;
  /// A block has so many consecutive tokens, and an even share of their keys.
  int window;
  FaultRecord* status;

  /// The keys that a token sees.
  [[nodiscard]] static int length_of(const attention::Sequence& sequence, int token) {
    const int length = sequence.keys - (sequence.first_token + sequence.tokens - 1 - token);
    return length > 0 ? length : 0;
  }

  void describe_row(int token, int length, int sequence) const {
    lengths[token] = length;
    if (sequences != nullptr) sequences[token] = sequence;
  }

  [[nodiscard]] uint32_t page_of(int sequence, int key) const {
    return page_table[sequence * table_stride + page_size.page_of(key)];
  }
  [[nodiscard]] int place_of(int key) const { return page_size.place_of(key); }
};

}  // namespace sluice::device::indexer
