#pragma once

// What every scheduler starts from: the batch's lengths, and the work of one tile of rows.

#include "attention/kernels/shared_storage.cuh"

namespace sluice::device::attention {

/// All tiles for the queries from `token` on, and one pack of heads. There is at least one, so that
/// rows with no keys need no path of their own.
template <Tiling kTiling, class Mask>
Work whole_work(const Arguments& arguments, const Sequence& sequence, int token, int pack) {
  const Batch& batch = arguments.batch;
  const int tokens = min(sequence.tokens - token, arguments.tile_tokens);
  const int first_position = sequence.keys - sequence.tokens;
  const int position = first_position + token;
  const bool is_tree = kTiling.tree && sequence.tokens <= arguments.trees.drafts + 1;
  // A draft's position is its depth, so its window may reach back as far as the root's.
  const KeyRange seen = Mask::visible(batch, is_tree ? first_position : position,
                                      position + tokens - 1, sequence.keys);
  constexpr int kAlignment = kTiling.invariant ? kTiling.keys : kTiling.box_keys;
  const int first_key = kAlignment > 1 ? seen.begin & -kAlignment : seen.begin;
  const int kv_head = arguments.packs_per_group > 1 ? pack / arguments.packs_per_group : pack;
  const int head = (pack - kv_head * arguments.packs_per_group) * arguments.pack;
  return {.tiles = max(divide_up(seen.end - first_key, kTiling.keys), 1),
          .first_key = first_key,
          .live = Mask::visible(batch, first_position, sequence.keys - 1, sequence.keys),
          .origin = kTiling.listed ? sequence.first_token : sequence.origin,
          .kv_head = kv_head,
          .first_token = sequence.first_token + token,
          .tokens = tokens,
          .first_head = kv_head * arguments.group + head,
          .heads = min(arguments.group - head, arguments.pack),
          .position = position,
          .splits = 1,
          .tree = {static_cast<uint16_t>(kTiling.tree ? sequence.index : 0),
                   static_cast<short>(is_tree ? token : -1)}};
}

/// Every block reads all lengths, and one reports. A rehearsal has no `status`.
inline void report_faulty(bool faulty, FaultRecord* status) {
  if (faulty && status != nullptr && blockIdx.x + blockIdx.y == 0)
    report(status, Fault::SequenceLength);
}

/// The batch, a sequence to a lane. The first 32 are read once.
struct Lengths {
  explicit Lengths(const Batch& batch) : batch(batch), leading(batch.sequence(lane_index())) {}

  [[nodiscard]] Sequence from(int first) const {
    return first == 0 ? leading : batch.sequence(first + lane_index());
  }

  /// Reads those again. True if they are the whole batch, and have not changed.
  bool confirm() {
    const Sequence before = leading;
    leading = batch.sequence(lane_index());
    return __all_sync(kAllLanes, leading.is_same(before)) && batch.size <= kWarpSize;
  }

  const Batch& batch;
  Sequence leading;
};

}  // namespace sluice::device::attention
