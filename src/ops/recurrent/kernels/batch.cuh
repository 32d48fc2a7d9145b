#pragma once

// What starts and slots mean. Read by the host's references and by kernels.

#include "device/faults.cuh"

namespace sluice::device::recurrent {

/// Sequences of up to so many tokens are stepped through. Longer ones are cut into spans.
constexpr int kMostSteps = 8;
constexpr int kSpan = 64;
constexpr int kNoSlot = -1;

struct Sequence {
  int first;
  int tokens;  ///< 0 if its starts are at fault.
  int slot;
  int initial;
  bool has_good_starts;

  [[nodiscard]] bool uses_slots() const { return tokens > 0 && slot != kNoSlot; }
};

/// Checks compare all sequences with one. Threads share that work: each takes every `stride`th from
/// `first` on, and the check has passed if it has for all of them.
struct Share {
  int first = 0;
  int stride = 1;
};

struct Batch {
  const uint32_t* query_starts;
  const int* slots;
  const int* initial_slots;  ///< May be `slots`.
  const int* snapshot_slots;
  int size;
  int tokens;
  uint32_t most_tokens;  ///< In a sequence. With no query_starts, each has so many.
  uint32_t pool;
  FaultRecord* status;

  [[nodiscard]] Sequence operator[](int index) const {
    const uint32_t first = query_starts != nullptr ? query_starts[index] : index * most_tokens;
    const uint32_t end = query_starts != nullptr ? query_starts[index + 1] : first + most_tokens;
    const bool is_good =
        first <= end && end <= static_cast<uint32_t>(tokens) && end - first <= most_tokens;
    return {static_cast<int>(first), is_good ? static_cast<int>(end - first) : 0, slots[index],
            initial_slots[index], is_good};
  }

  [[nodiscard]] bool has(int slot) const { return static_cast<uint32_t>(slot) < pool; }

  /// Spans are numbered with gaps, so that no prefix sum is needed.
  [[nodiscard]] int spans() const { return tokens / kSpan + size; }
  [[nodiscard]] static int first_span(int index, const Sequence& sequence) {
    return sequence.first / kSpan + index;
  }

  /// Whether a sequence may run. If not, its slots stay as they are and its rows become zeros.
  [[nodiscard]] bool is_live(int index, const Sequence& own, Share share, bool reports) const {
    const bool is_outside = !has(own.slot) || (own.initial != kNoSlot && !has(own.initial));
    bool is_disordered = !own.has_good_starts;
    bool conflicts = false;
    for (int at = share.first; at < size; at += share.stride) {
      const Sequence other = (*this)[at];
      if (at == index || own.tokens == 0 || other.tokens == 0) continue;
      is_disordered |= at < index ? other.first + other.tokens > own.first
                                  : own.first + own.tokens > other.first;
      conflicts |= has(other.slot) && (other.slot == own.slot || other.slot == own.initial);
    }
    if (reports && is_disordered) report(status, Fault::SequenceLength);
    if (reports && own.uses_slots() && (is_outside || conflicts))
      report(status, is_outside ? Fault::StateSlot : Fault::SlotConflict);
    return own.uses_slots() && !is_outside && !is_disordered && !conflicts;
  }

  /// Whether the snapshot that a token of a live sequence asks for may be written.
  [[nodiscard]] bool may_snapshot(int index, int token, Share share, bool reports) const {
    const int slot = snapshot_slots[token];
    bool conflicts = false;
    for (int at = share.first; at < size; at += share.stride) {
      const Sequence other = (*this)[at];
      // Within one span, the thread that overwrites a part of a slot has read it before.
      const bool has_read = at == index && other.tokens <= kSpan;
      conflicts |=
          other.uses_slots() && (other.slot == slot || (other.initial == slot && !has_read));
    }
    for (int at = share.first; at < tokens; at += share.stride)
      conflicts |= at != token && snapshot_slots[at] == slot;
    if (has(slot) && !conflicts) return true;
    if (reports) report(status, has(slot) ? Fault::SlotConflict : Fault::StateSlot);
    return false;
  }
};

}  // namespace sluice::device::recurrent
