#pragma once

// One warp of each block reads the lengths, a sequence to a lane, and finds that block's work. It
// calls `start(lane, work)` with the lane that holds the work. Decode stops if that gives false.

#include "attention/kernels/census.cuh"
#include "attention/kernels/segments.cuh"
#include "device/grid_sync.cuh"
#include "device/warp.cuh"

namespace sluice::device::attention {

/// Each lane's share of the sum of `cost` over the batch.
template <class Cost>
auto survey(const Lengths& lengths, FaultRecord* status, const Cost& cost) {
  auto total = cost(lengths.leading);
  bool faulty = lengths.leading.faulty;
#pragma unroll 2
  for (int first = kWarpSize; first < lengths.batch.size; first += kWarpSize) {
    const Sequence sequence = lengths.batch.sequence(first + lane_index());
    total += cost(sequence);
    faulty |= sequence.faulty;
  }
  report_faulty(faulty, status);
  return total;
}

/// Cuts a whole work, which lies at `offset` among all tiles, down to this block's slice of them.
template <Tiling kTiling>
__forceinline__ void take_slice(Work& work, int offset, int cost, uint32_t quota, int end) {
  const int first_block = offset / quota;
  const int skipped = max(static_cast<int>(blockIdx.y * quota) - offset, 0);
  work.split = blockIdx.y - first_block;
  work.splits = (offset + work.tiles - 1) / quota - first_block + 1;
  // A block has at most two split works, its first and its last.
  work.first_slot = 2 * (blockIdx.x * gridDim.y + first_block);
  work.first_key += skipped * kTiling.keys;
  work.is_last = offset + cost >= end;
  work.tiles = min(work.tiles, end - offset) - skipped;
}

/// Stream-K: lays the tiles of all sequences end to end, and gives each block of a column of the
/// grid an equal slice. Columns are packs of heads, which so read a page at about the same time.
/// Returns the tiles in a slice.
template <Tiling kTiling, class Mask, class Start>
int schedule_decode(const Arguments& arguments, const Lengths& lengths, FaultRecord* status,
                    const Start& start) {
  using Costs = Census<kTiling, Mask>;
  constexpr int kWorthSplitting = 4;
  const auto cost = [&](const Sequence& sequence) { return Costs::cost(arguments, sequence); };
  const bool has_census = Costs::is_taken(arguments.batch);
  const int part = has_census ? Costs::read(status == nullptr) : cost(lengths.leading);
  report_faulty(lengths.leading.faulty, status);
  const int total = __reduce_add_sync(kAllLanes, part) - Costs::kFinishCost;
  // Merging takes as long as a few tiles.
  const uint32_t blocks = total < kWorthSplitting ? 1 : gridDim.y;
  uint32_t quota = (max(total, 1) + blocks - 1) / blocks;
  if (kTiling.verifies() && !has_census) {
    // Many rows are slow to merge, so a slice grows a little if it then holds any sequence whole.
    const uint32_t longest = __reduce_max_sync(kAllLanes, part);
    if (longest <= quota + 2) quota = max(quota, longest);
  }
  const int begin = blockIdx.y * quota;
  const int end = min(begin + static_cast<int>(quota), total);

  if (begin >= end) return quota;

  const int part_end = has_census ? inclusive_sum(part) : 0;
  int passed = 0;
#pragma unroll 1
  for (int first = 0; passed < end; first += kWarpSize) {
    if (has_census) {
      // On to the next part with some of this block's tiles.
      const int next = __ffs(__ballot_sync(kAllLanes, part_end > max(passed, begin))) - 1;
      first = max(first, next * Costs::part_size(arguments.batch));
      passed = max(passed, __shfl_sync(kAllLanes, part_end - part, next));
    }
    if (first >= arguments.batch.size) break;
    const Sequence sequence = lengths.from(first);
    const int own = cost(sequence);
    const int before = passed;
    passed += __reduce_add_sync(kAllLanes, own);
    if (passed <= begin) continue;

    Work work = whole_work<kTiling, Mask>(arguments, sequence, 0, blockIdx.x);
    const int offset = before + inclusive_sum(own) - own;
    take_slice<kTiling>(work, offset, own, quota, end);
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, own > 0 && work.tiles > 0); lanes != 0;
         lanes &= lanes - 1) {
      if (!start(__ffs(lanes) - 1, work)) return quota;
    }
  }
  return quota;
}

/// Stream-K for a latent cache, whose sequences may have any number of tiles of rows: its items.
/// Partial sums are as large as a tile of keys, so where giving every item the same number of
/// blocks is nearly as even, it does that, and no block has two items.
template <Tiling kTiling, class Mask, class Start>
int schedule_latent(const Arguments& arguments, const Lengths& lengths, FaultRecord* status,
                    const Start& start) {
  constexpr int kFinishCost = 1;  // In tiles.
  constexpr int kSplitCost = 3;
  const auto items_of = [&](const Sequence& sequence) {
    return divide_up(sequence.tokens, arguments.tile_tokens);
  };
  const auto tiles_of = [](const Sequence& sequence) {
    return sequence.tokens > 0 ? max(divide_up(sequence.keys, kTiling.keys), 1) : 0;
  };
  int items = 0;
  int longest = 0;
  const int total =
      __reduce_add_sync(kAllLanes, survey(lengths, status, [&](const Sequence& sequence) {
                          items += items_of(sequence);
                          longest = max(longest, tiles_of(sequence));
                          return items_of(sequence) * (tiles_of(sequence) + kFinishCost);
                        }));
  items = __reduce_add_sync(kAllLanes, items);
  longest = __reduce_max_sync(kAllLanes, longest);
  if (items == 0) return 0;

  const int blocks = gridDim.y;
  // Past 64 splits of many rows, more partial sums cost as much as they save, up to a few tiles.
  const int most_splits = longest < kSplitCost ? 1
                          : arguments.pack <= 2 * kWarpRows
                              ? blocks
                              : max(64 / (items * arguments.packs), divide_up(longest, 4));
  const int item_blocks = min(blocks / items, most_splits);
  int quota = divide_up(total, blocks);
  const bool is_aligned = item_blocks > 0 && divide_up(longest, item_blocks) <= quota + kSplitCost;
  if (is_aligned) quota = divide_up(longest, item_blocks);
  const int begin = blockIdx.y * quota;
  const int end = begin + quota;

  int passed = 0;
#pragma unroll 1
  for (int first = 0; first < arguments.batch.size && passed < end; first += kWarpSize) {
    const Sequence sequence = lengths.from(first);
    const int cost = is_aligned ? item_blocks * quota : tiles_of(sequence) + kFinishCost;
    const int own = items_of(sequence) * cost;
    const int before = passed;
    passed += __reduce_add_sync(kAllLanes, own);
    if (passed <= begin) continue;

    const int first_offset = before + inclusive_sum(own) - own;
    const int end_offset = min(first_offset + own, end);
    int item = max(begin - first_offset, 0) / cost;
    // The lanes with items in this block's slice take turns, each until it has none left.
#pragma unroll 1
    while (true) {
      const int offset = first_offset + item * cost;
      const uint32_t lanes = __ballot_sync(kAllLanes, offset < end_offset);
      if (lanes == 0) break;
      const int lane = __ffs(lanes) - 1;
      Work work =
          whole_work<kTiling, Mask>(arguments, sequence, item * arguments.tile_tokens, blockIdx.x);
      take_slice<kTiling>(work, offset, cost, quota, end);
      if (lane_index() == lane) ++item;
      if (__shfl_sync(kAllLanes, work.tiles, lane) > 0 && !start(lane, work)) return quota;
    }
  }
  return quota;
}

/// The items of one sequence's prefill: a tile of rows, for a pack of heads, for one KV split.
template <Tiling kTiling, class Mask>
struct PrefillItems {
  /// Packs are taken a few at a time, so that their keys and values stay in L2.
  static constexpr int kKeysInL2 =
      (16 << 20) / ((kTiling.head_dim + kTiling.value_dim) * kTiling.cache_bytes);

  int row_tiles;
  int span;  ///< About the most tiles of keys that a tile of rows sees.
  int splits = 1;

  PrefillItems(const Arguments& arguments, const Sequence& sequence)
      : row_tiles(sequence.tokens > arguments.decode_tokens
                      ? divide_up(sequence.tokens, arguments.tile_tokens)
                      : 0),
        span(min(sequence.keys, Mask::reach(arguments.batch)) / kTiling.keys + 1) {}

  [[nodiscard]] int count(const Arguments& arguments) const {
    return row_tiles * arguments.packs * splits;
  }

  /// Enough splits to occupy every block and, where they stay long, to even out the last round.
  void choose_splits(float blocks_per_tile) {
    if constexpr (kTiling.invariant) return;
    const float blocks = span * blocks_per_tile;
    constexpr int kShortestSplit =
        kTiling.head_dim > 96 ? kTiling.head_dim / 16 : 6;  // It repays its merging.
    const int to_fill = min(static_cast<int>(blocks), span / kShortestSplit);
    const int to_even = min(static_cast<int>(kSplitsPerBlock * blocks), span / 64);
    splits = min(max(max(to_fill, to_even), 1), kMostSplits);
  }

  /// The last rows come first, as they see the most keys. It may have no tiles.
  [[nodiscard]] Work work(const Arguments& arguments, const Sequence& sequence,
                          uint32_t item) const {
    const uint32_t whole = item / splits;
    const int heads_in_l2 = max(kKeysInL2 / (span * kTiling.keys), 1);
    // Each batch of packs starts with long items, which only enough short ones even out.
    const int wanted = max(heads_in_l2 * arguments.packs_per_group, int(gridDim.x) / row_tiles);
    const uint32_t most = divide_up(arguments.packs, divide_up(arguments.packs, wanted));
    const uint32_t first_pack = whole / (row_tiles * most) * most;
    const uint32_t packs = min(most, arguments.packs - first_pack);
    const uint32_t index = whole - first_pack * row_tiles;
    const int token = (row_tiles - 1 - index / packs) * arguments.tile_tokens;
    Work work = whole_work<kTiling, Mask>(arguments, sequence, token, first_pack + index % packs);
    if (splits == 1) return work;
    const int each = divide_up(work.tiles, splits);
    work.split = item % splits;
    work.splits = divide_up(work.tiles, each);
    work.first_key += work.split * each * kTiling.keys;
    work.tiles = min(each, work.tiles - work.split * each);
    return work;
  }
};

/// Persistent blocks draw items from a counter as they become free. The sequences that are split
/// come first: they are the longest, and an item's number can then serve as its slot.
template <Tiling kTiling, class Mask, class Start>
void schedule_prefill(const Arguments& arguments, const Lengths& lengths, const Start& start) {
  const float total =
      sum_over_lanes<kWarpSize>(survey(lengths, arguments.status, [&](const Sequence& sequence) {
        const PrefillItems<kTiling, Mask> items(arguments, sequence);
        return static_cast<float>(items.count(arguments)) * items.span;
      }));
  // The half keeps a whole quotient from being rounded down.
  const float blocks_per_tile = __fdividef(gridDim.x + 0.5f, total);

  uint32_t item = blockIdx.x;
  uint32_t passed = 0;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
#pragma unroll 1
    for (int first = 0; first < arguments.batch.size; first += kWarpSize) {
      const Sequence sequence = lengths.from(first);
      PrefillItems<kTiling, Mask> items(arguments, sequence);
      items.choose_splits(blocks_per_tile);
      const uint32_t own = (items.splits == 1) == pass ? items.count(arguments) : 0;
      const uint32_t before = passed;
      passed += __reduce_add_sync(kAllLanes, own);
      if (item >= passed) continue;

      const uint32_t offset = before + inclusive_sum(own) - own;
#pragma unroll 1
      while (item < passed) {
        Work work{};
        if (item - offset < own) work = items.work(arguments, sequence, item - offset);
        work.first_slot = item - work.split;
        const uint32_t lanes = __ballot_sync(kAllLanes, work.tiles > 0);
        if constexpr (kTiling.invariant) {
          start_segments<kTiling>(__ffs(lanes) - 1, work, 0, segment_of<kTiling>(work, 0).splits,
                                  start);
        } else if (lanes != 0) {
          start(__ffs(lanes) - 1, work);
        }
        if (lane_index() == 0) item = gridDim.x + atomicAdd(&arguments.tile_counter->dealt, 1);
        item = __shfl_sync(kAllLanes, item, 0);
      }
    }
  }
}

/// By the scheduling warp, once it has drawn its last item.
inline void leave_tile_counter(TileCounter& tile_counter) {
  if (lane_index() == 0 && arrives_last(&tile_counter.blocks_done, gridDim.x))
    tile_counter.dealt = 0;
}

}  // namespace sluice::device::attention
