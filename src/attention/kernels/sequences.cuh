#pragma once

// What starts and lengths mean. Read by the host's reference and by kernels.

#include "device/integers.cuh"

namespace sluice::device::attention {

/// Further than any key is from any query.
constexpr int kNoLimit = 1 << 29;

/// Of a tree: each has a bit of a mask.
constexpr int kMostDrafts = 64;

/// Keys [begin, end) of a sequence.
struct KeyRange {
  int begin;
  int end;
};

/// Chunked attention: drops the keys before the chunk of key `first`, unless `chunk` is 0.
constexpr KeyRange within_chunk(KeyRange range, int first, int chunk) {
  if (chunk == 0 || first < 0) return range;
  const int start = first / chunk * chunk;
  return {start > range.begin ? start : range.begin, range.end};
}

struct Sequence {
  int first_token = 0;
  int tokens = 0;
  int origin = 0;  ///< Its row of the page table, or else its first row of keys.
  int keys = 0;
  bool faulty = false;
  int index = 0;

  /// Of two readings at one index.
  [[nodiscard]] bool is_same(const Sequence& other) const {
    return first_token == other.first_token && tokens == other.tokens && origin == other.origin &&
           keys == other.keys && faulty == other.faulty;
  }
};

struct Batch {
  const uint32_t* query_starts;
  const uint32_t* key_starts;
  const uint32_t* key_lengths;
  int size;
  uint32_t tokens;
  uint32_t key_rows;     ///< Of keys that are not paged.
  uint32_t most_tokens;  ///< In a sequence. With no query_starts, each has so many.
  uint32_t most_keys;
  /// How far a query sees on each side of its own key.
  int behind;
  int ahead;

  /// Past the batch, it is empty. What is at fault is left out.
  [[nodiscard]] Sequence sequence(int index) const {
    // No branch depends on a value that is read, so that the reads of several calls overlap.
    const bool exists = index < size;
    const int at = exists ? index : 0;
    const uint32_t first = query_starts != nullptr ? query_starts[at] : at * most_tokens;
    const uint32_t last = query_starts != nullptr ? query_starts[at + 1] : first + most_tokens;
    const bool paged = key_lengths != nullptr;
    const uint32_t begin = key_starts != nullptr ? key_starts[at] : 0;
    const uint32_t* ends = paged ? key_lengths : key_starts;
    const uint32_t end = ends != nullptr ? ends[paged ? at : at + 1] : key_rows;

    const bool has_queries = first <= last && last <= tokens && last - first <= most_tokens;
    const bool has_keys = begin <= end && end - begin <= most_keys && (paged || end <= key_rows);
    const uint32_t origin = has_keys ? begin : 0;
    return {.first_token = static_cast<int>(first),
            .tokens = exists && has_queries ? static_cast<int>(last - first) : 0,
            .origin = paged ? at : static_cast<int>(origin),
            .keys = has_keys ? static_cast<int>(end - begin) : 0,
            .faulty = !has_queries || !has_keys,
            .index = at};
  }

  /// A quick test, which is true of every sequence that has both queries and keys.
  [[nodiscard]] bool may_have_work(int index) const {
    const int at = index < size ? index : 0;
    const uint32_t queries = query_starts != nullptr ? query_starts[at + 1] - query_starts[at] : 1;
    const uint32_t keys = key_lengths != nullptr ? key_lengths[at] : 1;
    return index < size && queries != 0 && keys != 0;
  }

  /// What the queries that are aligned with keys `first` to `last` see. It may be empty.
  [[nodiscard]] KeyRange visible(int first, int last, int keys) const {
    return {first > behind ? first - behind : 0, last + ahead < keys ? last + ahead + 1 : keys};
  }
};

}  // namespace sluice::device::attention
