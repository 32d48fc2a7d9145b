#pragma once

// Read by the host's references and by kernels.

#include "attention/kernels/page_size.cuh"
#include "device/faults.cuh"
#include "device/vectors.cuh"

namespace sluice::device::cache {

constexpr int kThreads = 128;
/// Of a block that has all of a token's queries, keys or values.
constexpr int kMostRowThreads = 512;
/// The largest magnitude that e4m3 rounds, and does not saturate.
constexpr float kMostThatFits = 464;

/// Heads of tokens, or of the slots of a cache. Pitches are in bytes.
struct Heads {
  uint8_t* data;
  int64_t page_pitch;
  int64_t row_pitch;
  int64_t head_pitch;

  [[nodiscard]] uint8_t* at(int64_t page, int64_t row, int64_t head) const {
    return data + page * page_pitch + row * row_pitch + head * head_pitch;
  }
};

/// Whether an index is below `count`. One that is neither that nor -1 is a fault.
inline bool is_in_cache(int index, uint32_t count, FaultRecord* status) {
  const bool inside = index >= 0 && static_cast<uint32_t>(index) < count;
  if (!inside && index != Indices::kNone) report(status, Fault::PageId);
  return inside;
}

/// A head is made of pairs of values. RoPE rotates the first rotary_dim / 2.
struct Pairing {
  int head_dim;
  int rotary_dim;
  bool interleaved;
  int value_dim;
  /// Powers of two. Short runs on many lanes end sooner, and long ones take fewer instructions.
  int most_run = 8;
  int most_lanes = kWarpSize;

  /// Values are stored in slices as wide as a key, of which the last may be short.
  [[nodiscard]] constexpr int value_slices() const { return divide_up(value_dim, head_dim); }
  /// A lane takes so many consecutive pairs, which lie in two runs of as many values.
  [[nodiscard]] constexpr int run() const {
    const int sizes = most_run | rotary_dim / 2 | (head_dim - rotary_dim) / 2;
    return sizes & -sizes;
  }
  /// Lanes that share a head.
  [[nodiscard]] constexpr int lanes() const {
    int lanes = 1;
    while (lanes < most_lanes && 2 * lanes * run() < head_dim) lanes *= 2;
    return lanes;
  }
  [[nodiscard]] constexpr bool has_rope(int pair) const { return 2 * pair < rotary_dim; }
  /// Where the two runs of the pairs from `pair` on begin.
  [[nodiscard]] constexpr int start(int pair, int half) const {
    return has_rope(pair) && !interleaved ? pair + half * (rotary_dim / 2)
                                          : 2 * pair + half * run();
  }
};

/// Queries, keys or values.
struct Part {
  Heads input;
  Heads output;
  const void* norm;
  FloatType norm_type;
  float factor;
  bool must_fit;  ///< For e4m3 with no scale given.
};

struct WriteArguments {
  Part parts[3];
  Indices slots;
  Indices positions;
  const void* cos_sin;
  int64_t cos_sin_stride;
  FloatType cos_sin_type;
  uint32_t position_count;
  uint32_t slot_count;
  uint32_t page_size;
  int query_heads;
  int kv_heads;
  float epsilon;
  FaultRecord* status;

  /// Whether a token's position has a row in the table.
  [[nodiscard]] bool can_rotate(int position, int slot) const {
    const bool inside = static_cast<uint32_t>(position) < position_count;
    if (!inside && slot != Indices::kNone) report(status, Fault::SequenceLength);
    return inside;
  }
};

struct GatherArguments {
  Heads cache;
  Heads latents;
  Heads rotaries;
  const uint32_t* page_table;
  int64_t table_stride;
  const uint32_t* key_starts;
  const uint32_t* first_keys;
  int sequences;
  uint32_t keys;  ///< Rows of the output.
  uint32_t pages;
  uint32_t table_width;
  attention::PageSize page_size;
  int rotary_copies;
  float scale;
  FaultRecord* status;

  /// Of every `step`th sequence from `first` on.
  void check_starts(int first, int step) const {
    for (int sequence = first; sequence < sequences; sequence += step) {
      if (key_starts[sequence] > key_starts[sequence + 1] || key_starts[sequence + 1] > keys)
        report(status, Fault::SequenceLength);
    }
  }

  [[nodiscard]] bool is_gathered(uint32_t row) const {
    return row < keys && row >= key_starts[0] && row < key_starts[sequences];
  }

  /// Of a row that is_gathered(). Null after a fault.
  [[nodiscard]] const uint8_t* source(uint32_t row) const {
    int sequence = 0;
    for (int end = sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (key_starts[middle] <= row ? sequence : end) = middle;
    }
    const uint64_t key =
        uint64_t{row - key_starts[sequence]} + (first_keys != nullptr ? first_keys[sequence] : 0);
    const uint32_t column = page_size.page_of(static_cast<uint32_t>(key));
    if (key >> 31 != 0 || column >= table_width)
      return report(status, Fault::SequenceLength), nullptr;
    const uint32_t page = page_table[sequence * table_stride + column];
    if (page >= pages) return report(status, Fault::PageId), nullptr;
    return cache.at(page, page_size.place_of(static_cast<uint32_t>(key)), 0);
  }
};

struct CopyArguments {
  Heads pools[2];
  Indices sources;
  Indices destinations;
  int count;
  uint32_t pages;
  uint32_t page_size;
  uint32_t kv_heads;
  uint32_t head_bytes[2];
  FaultRecord* status;

  [[nodiscard]] bool copies(int source, int destination) const {
    const bool has_source = is_in_cache(source, pages, status);
    return is_in_cache(destination, pages, status) && has_source && source != destination;
  }

  /// For a pair that copies(): looks for a race with it, in every `step`th pair from `first` on.
  void find_conflict(int source, int destination, int first, int step) const {
    for (int pair = first; pair < count; pair += step) {
      const int from = sources[pair];
      const int to = destinations[pair];
      const bool meets = from == destination || (to == destination && from != source);
      if (meets && copies(from, to)) return report(status, Fault::PageConflict);
    }
  }
};

}  // namespace sluice::device::cache
