#pragma once

#include "attention/kernels/sequences.cuh"
#include "device/sync.cuh"

namespace sluice::device::attention {

/// What a paged batch holds of one sequence, a word to a lane. One load tells whether it has
/// changed.
class SequenceWords {
 public:
  SequenceWords(const Batch& batch, int index) : batch_(batch), index_(index) {
    const int at = index < batch.size ? index : 0;
    const bool is_start = lane_index() < 2 && batch.query_starts != nullptr;
    place_ = is_start ? batch.query_starts + at + lane_index() : batch.key_lengths + at;
    word_ = read_again();
  }

  [[nodiscard]] uint32_t word() const { return word_; }
  [[nodiscard]] uint32_t read_again() const { return *place_; }

  /// For a batch with at most one query in a sequence.
  [[nodiscard]] Sequence sequence() const {
    const auto of_lane = [&](int lane) { return __shfl_sync(kAllLanes, word_, lane); };
    const auto start = [&](int end) {
      return batch_.query_starts != nullptr ? of_lane(end) : index_ + end;
    };
    const uint32_t starts[] = {start(0), start(1)};
    const uint32_t length = of_lane(2);
    Batch alone = batch_;
    alone.query_starts = starts;
    alone.key_starts = nullptr;
    alone.key_lengths = &length;
    Sequence sequence = alone.sequence(0);
    sequence.origin = index_;
    return index_ < batch_.size ? sequence : Sequence{};
  }

 private:
  const Batch& batch_;
  const uint32_t index_;
  const uint32_t* place_;
  uint32_t word_;
};

}  // namespace sluice::device::attention
