#pragma once

// How a warp finds its tokens. A span is 64 tokens of a sequence, or its rest. A chunk is a span,
// or the part of one that ends at a snapshot or follows one.

#include "device/sync.cuh"
#include "ops/recurrent/kernels/batch.cuh"

namespace sluice::device::recurrent {

inline Share by_lane() { return {lane_index(), kWarpSize}; }

inline bool is_live(const Batch& batch, int index, const Sequence& own, bool reports = false) {
  return __all_sync(kAllLanes, batch.is_live(index, own, by_lane(), reports));
}

/// The slot of a token's snapshot, or none if it may not be written.
inline int checked_snapshot(const Batch& batch, int index, int token, bool reports) {
  const bool may = __all_sync(kAllLanes, batch.may_snapshot(index, token, by_lane(), reports));
  return may ? batch.snapshot_slots[token] : kNoSlot;
}

struct Span {
  int index = 0;
  Sequence sequence{};
  int first = 0;
  int end = 0;
  bool is_live = false;
};

/// It is empty and not live for a number that no sequence of over `least` tokens has.
inline Span find_span(const Batch& batch, int number, int least) {
#pragma unroll 1
  for (int base = 0; base < batch.size; base += kWarpSize) {
    const int at = min(base + lane_index(), batch.size - 1);
    const Sequence own = batch[at];
    const uint32_t place = number - Batch::first_span(at, own);
    const uint32_t lanes =
        __ballot_sync(kAllLanes, own.tokens > least && place < divide_up(own.tokens, kSpan));
    if (lanes == 0) continue;
    const int index = base + __ffs(lanes) - 1;
    const Sequence sequence = batch[index];
    const int first = sequence.first + (number - Batch::first_span(index, sequence)) * kSpan;
    return {index, sequence, first, min(first + kSpan, sequence.first + sequence.tokens),
            is_live(batch, index, sequence)};
  }
  return {};
}

/// Walks the chunks from the start of a span on.
class Chunks {
 public:
  Chunks(const Batch& batch, int first, int end)
      : first(first), snapshots_(batch.snapshot_slots), span_end_(first), end_(end) {
    if (snapshots_ != nullptr) look_ahead();
  }

  bool next() {
    first += tokens;
    if (first < span_end_) {
      cuts_ >>= tokens;
    } else {
      if (first == end_) return false;
      span_end_ = min(first + kSpan, end_);
      if (snapshots_ != nullptr) {
        cuts_ = __ballot_sync(kAllLanes, ahead_[0] != kNoSlot) |
                uint64_t{__ballot_sync(kAllLanes, ahead_[1] != kNoSlot)} << 32;
        look_ahead();
      }
    }
    tokens = has_snapshot() ? __ffsll(cuts_) : span_end_ - first;
    return true;
  }

  [[nodiscard]] int last() const { return first + tokens - 1; }
  /// After its last token.
  [[nodiscard]] bool has_snapshot() const { return cuts_ != 0; }

  int first;
  int tokens = 0;

 private:
  void look_ahead() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = span_end_ + half * kWarpSize + lane_index();
      ahead_[half] = token < end_ ? snapshots_[token] : kNoSlot;
    }
  }

  const int* snapshots_;
  int span_end_;
  int end_;
  uint64_t cuts_ = 0;
  int ahead_[2] = {};
};

}  // namespace sluice::device::recurrent
