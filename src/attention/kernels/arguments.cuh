#pragma once

#include "attention/kernels/page_size.cuh"
#include "attention/kernels/sequences.cuh"
#include "attention/kernels/tiling.cuh"
#include "device/faults.cuh"
#include "device/vectors.cuh"

namespace sluice::device::attention {

constexpr int kMostDecodeSplits = 128;
/// A tile of prefill has at most so many KV splits, which are added a few at a time, in rounds.
constexpr int kMostSplits = 256;
constexpr int kFanIn = 4;
constexpr int kMergeLevels = 4;
/// Prefill may cut long work into about so many splits for each block.
constexpr int kSplitsPerBlock = 4;

/// Batch invariance cuts keys at multiples of this, whatever the batch.
constexpr int kSegmentKeys = 256;
/// The slot of a segment that its own block folds.
constexpr int kNotSpread = -1;
constexpr int kFoldThreads = 256;

/// A row's online softmax: its weights are 2^(logit - reference), and `sum` is their total.
struct alignas(8) RowStatistics {
  float reference;
  float sum;
};

/// Beside the partial sums of one row group in prefill. `arrivals` is zero between launches.
struct MergeSlot {
  RowStatistics rows[kMergeLevels][kWarpRows];
  uint32_t arrivals[kMergeLevels];
};

/// Deals out prefill work, and counts the blocks of decode. Zero between launches.
struct TileCounter {
  uint32_t dealt;
  uint32_t blocks_done;
  uint32_t blocks_started;
};

/// Keys or values. Pitches are in bytes.
struct Cache {
  const uint8_t* data;
  int64_t page_pitch;
  int64_t key_pitch;
  int64_t head_pitch;
};

/// What the output gate is a function of. Pitches are in bytes.
struct Gates {
  const uint8_t* data;
  int64_t token_pitch;
  int64_t head_pitch;
  FloatType type;
};

/// The parents of each sequence's drafts. One with more queries than its drafts and root has none.
struct Trees {
  const int* parents;
  int64_t stride;
  int drafts;
};

struct Arguments {
  TensorMap cache_maps[2];
  TensorMap query_map;
  Batch batch;
  Cache caches[2];
  const uint32_t* page_table;
  int64_t table_stride;
  uint32_t pages;
  PageSize page_size;

  /// Strides count elements.
  const uint16_t* query;
  int64_t query_stride;
  int64_t query_head_stride;
  uint16_t* output;
  int64_t output_stride;
  int64_t output_head_stride;
  float* lse;
  int64_t lse_stride;
  const void* sinks;
  bool sinks_are_f32;

  /// GQA: the query heads of a KV head form `packs_per_group` packs. A tile's rows go through a
  /// pack's heads, then on to the next token.
  int group;
  int pack;
  int packs_per_group;
  int packs;
  int pack_reciprocal;  ///< 2^16 / pack, rounded up.
  int tile_tokens;
  /// Sequences with at most so many queries are the decode kernel's.
  int decode_tokens;

  /// To logits in base 2. With a soft cap, from the tanh, whose argument has `cap_factor`.
  float logit_factor;
  float cap_factor;
  float value_scale;

  /// Of the kernel that is launched. Decode's slots and arrivals are zero between launches.
  float* partial_sums;
  uint32_t* arrivals;
  MergeSlot* merge_slots;
  TileCounter* tile_counter;
  FaultRecord* status;

  /// The operands' own sizes of keys and of values, for a padded tiling.
  int dims[2];
  Gates gates;
  Trees trees;

  /// Batch invariance. Sequences of up to `spread_tokens` queries share so many slots of
  /// `partial_sums`, each with a row for all heads.
  int heads;
  int spread_tokens;
  int slots;
  float* segment_totals;
};

}  // namespace sluice::device::attention
