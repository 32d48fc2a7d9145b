#pragma once

// Batch invariance. Keys are cut into segments at fixed positions, and each work is one segment,
// begun from nothing. A row's result is its segments folded in order, in one of two ways that give
// the same bits. A block takes them in turn and folds as it goes; or a sequence with few queries is
// spread: its segments go to many blocks, and a second kernel folds what they leave.

#include "attention/kernels/rows.cuh"
#include "attention/kernels/work.cuh"

namespace sluice::device::attention {

/// Of a row's total and its next segment. One with no keys changes nothing.
struct Fold {
  float old_weight;
  float new_weight;

  Fold(RowStatistics& total, RowStatistics next) {
    const float reference = fmaxf(total.reference, next.reference);
    old_weight = fast_exp2(total.reference - reference);
    new_weight = fast_exp2(next.reference - reference);
    total = {reference, (*this)(total.sum, next.sum)};
  }

  float operator()(float total, float next) const {
    return fmaf(new_weight, next, __fmul_rn(old_weight, total));
  }
};

inline int segments_of(int first_key, int end) {
  return max(divide_up(end, kSegmentKeys) - first_key / kSegmentKeys, 1);
}

/// The part of a whole work that lies in its `split`th segment.
template <Tiling kTiling>
Work segment_of(Work work, int split) {
  const int end = work.first_key + work.tiles * kTiling.keys;
  const int start = (work.first_key / kSegmentKeys + split) * kSegmentKeys;
  work.split = split;
  work.splits = segments_of(work.first_key, end);
  work.first_key = max(work.first_key, start);
  work.tiles = (min(end, start + kSegmentKeys) - work.first_key) / kTiling.keys;
  return work;
}

/// Starts `count` segments of the work in that lane, from `first` on, until one gives false.
template <Tiling kTiling, class Start>
__forceinline__ bool start_segments(int lane, const Work& work, int first, int count,
                                    const Start& start) {
  count = __shfl_sync(kAllLanes, count, lane);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    if (!start(lane, segment_of<kTiling>(work, first + i))) return false;
  }
  return true;
}

/// Goes through the batch, a sequence to a lane, and gives out slots for as long as they last. A
/// slot holds one segment of one token.
template <class Mask>
struct Spreader {
  int taken = 0;
  // Of this lane's sequence.
  KeyRange live;
  int segments;
  int first_slot;

  __forceinline__ void advance(const Arguments& arguments, const Sequence& sequence) {
    live = Mask::visible(arguments.batch, sequence.keys - sequence.tokens, sequence.keys - 1,
                         sequence.keys);
    segments = segments_of(live.begin, live.end);
    const bool wants = segments > 1 && sequence.tokens <= arguments.spread_tokens &&
                       segments * sequence.tokens <= arguments.slots;
    const int own = wants ? segments * sequence.tokens : 0;
    const int end = taken + inclusive_sum(own);
    first_slot = own > 0 && end <= arguments.slots ? end - own : kNotSpread;
    taken = min(__shfl_sync(kAllLanes, end, kWarpSize - 1), arguments.slots);
  }
};

/// A row's accumulators, then its statistics.
template <Tiling kTiling>
float* spread_row(const Arguments& arguments, int slot, int head) {
  return arguments.partial_sums +
         (int64_t{slot} * arguments.heads + head) * kTiling.spread_floats();
}

/// Decode's items, or their segments if they are spread, go to the blocks of a column in turn.
template <Tiling kTiling, class Mask, class Start>
void schedule_segments(const Arguments& arguments, const Lengths& lengths, FaultRecord* status,
                       const Start& start) {
  Spreader<Mask> spreader;
  uint32_t next = blockIdx.y;
  uint32_t passed = 0;
#pragma unroll 1
  for (int first = 0; first < arguments.batch.size; first += kWarpSize) {
    const Sequence sequence = lengths.from(first);
    report_faulty(sequence.faulty, status);
    spreader.advance(arguments, sequence);
    const bool is_spread = spreader.first_slot != kNotSpread;
    const uint32_t items = divide_up(sequence.tokens, arguments.tile_tokens);
    const bool is_ours = kTiling.is_latent() || sequence.tokens <= arguments.decode_tokens;
    const uint32_t own = is_spread ? items * spreader.segments : is_ours ? items : 0;
    const uint32_t offset = passed + inclusive_sum(own) - own;
    passed += __reduce_add_sync(kAllLanes, own);
#pragma unroll 1
    for (; next < passed; next += gridDim.y) {
      const int lane = __ffs(__ballot_sync(kAllLanes, next - offset < own)) - 1;
      const uint32_t split = (next - offset) / max(items, 1U);
      // The last rows come first, as they see the most keys.
      const int token = (items - 1 - (next - offset - split * items)) * arguments.tile_tokens;
      Work work = whole_work<kTiling, Mask>(arguments, sequence, token, blockIdx.x);
      int splits = 1;
      if (is_spread) {
        // Every item fills its slots of every segment.
        work.first_key = spreader.live.begin & -kTiling.keys;
        work.tiles = divide_up(spreader.live.end - work.first_key, kTiling.keys);
        work.first_slot = spreader.first_slot + split * sequence.tokens + token;
      } else {
        work.first_slot = kNotSpread;
        splits = segment_of<kTiling>(work, 0).splits;
      }
      if (!start_segments<kTiling>(lane, work, split, splits, start)) return;
    }
  }
}

/// A consumer's end of each work. It holds the total of the segments so far.
template <Tiling kTiling, class Element, bool kAdjacent>
class SegmentMerger {
  using GroupRows = Rows<kTiling, Element, kAdjacent>;
  static constexpr int kQuads = 2 * GroupRows::kGroups;

 public:
  __forceinline__ void finish(const Arguments& arguments, const Work& work, Place<kTiling> place,
                              typename GroupRows::Accumulators& accum,
                              const RowStatistics (&rows)[2]) {
    const GroupRows own(arguments, work, place);
    if (own.row_count() <= 0) return;
    const RowStatistics sums[] = {{rows[0].reference, sum_over_lanes<4>(rows[0].sum)},
                                  {rows[1].reference, sum_over_lanes<4>(rows[1].sum)}};
    if (kTiling.decodes && work.first_slot != kNotSpread) return leave(own, accum, sums);

    const bool is_first = work.split == 0;
    const bool is_last = work.split + 1 == work.splits;
    if (is_first) totals_[0] = totals_[1] = {kNoReference, 0};
    const Fold upper(totals_[0], sums[0]), lower(totals_[1], sums[1]);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [x, y, z, w] = is_first ? float4{} : total(arguments, quad);
      float* next = accum + 4 * quad;
      next[0] = upper(x, next[0]), next[1] = upper(y, next[1]);
      next[2] = lower(z, next[2]), next[3] = lower(w, next[3]);
    }
    if (is_last) {
      // It adds the sums of four lanes.
      if (lane_index() % 4 != 0) totals_[0].sum = totals_[1].sum = 0;
      return own.store(accum, totals_);
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* next = accum + 4 * quad;
      total(arguments, quad) = {next[0], next[1], next[2], next[3]};
    }
  }

 private:
  static __forceinline__ float4& total(const Arguments& arguments, int quad) {
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    float* floats = kTiling.has_shared_total()
                        ? shared_pointer<float>(SharedMemory<kTiling>::scratch())
                        : arguments.segment_totals + block * kTiling.total_floats();
    return (reinterpret_cast<float4*>(floats) + threadIdx.x)[quad * kTiling.consumer_threads()];
  }

  static __forceinline__ void leave(const GroupRows& own,
                                    const typename GroupRows::Accumulators& accum,
                                    const RowStatistics (&sums)[2]) {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(own.arguments, own.place.first_row() + lane / 4 + 8 * half);
      if (!row.is_in(own.work)) continue;
      float* columns = spread_row<kTiling>(own.arguments, own.work.first_slot + row.token,
                                           own.work.first_head + row.head);
      if (lane % 4 == 0 && own.place.along_columns == 0)
        *reinterpret_cast<RowStatistics*>(columns + kTiling.value_dim) = sums[half];
      columns += own.place.along_columns * 8 * kQuads + lane % 4 * (kAdjacent ? 4 : 2);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        *reinterpret_cast<float2*>(columns + i / 2 * 16 + i % 2 * (kAdjacent ? 2 : 8)) = {
            accum[4 * i + 2 * half], accum[4 * i + 2 * half + 1]};
      }
    }
  }

  RowStatistics totals_[2] = {};
};

/// The second kernel. The warps of the grid take turns at 128 columns of a row.
template <Tiling kTiling, class Element, class Mask>
struct FoldKernel {
  static constexpr int kRowTasks = divide_up(kTiling.value_dim, 4 * kWarpSize);

  static __forceinline__ void run(const Arguments& arguments) {
    pdl_launch_and_wait();
    Spreader<Mask> spreader;
    uint32_t next = warp_index() * gridDim.x + blockIdx.x;
    uint32_t passed = 0;
#pragma unroll 1
    for (int first = 0; first < arguments.batch.size; first += kWarpSize) {
      const Sequence sequence = arguments.batch.sequence(first + lane_index());
      spreader.advance(arguments, sequence);
      const uint32_t own =
          spreader.first_slot != kNotSpread ? sequence.tokens * arguments.heads * kRowTasks : 0;
      const uint32_t offset = passed + inclusive_sum(own) - own;
      passed += __reduce_add_sync(kAllLanes, own);
#pragma unroll 1
      for (; next < passed; next += gridDim.x * (kFoldThreads / kWarpSize)) {
        const int lane = __ffs(__ballot_sync(kAllLanes, next - offset < own)) - 1;
        const auto from_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const uint32_t task = next - from_lane(offset);
        const int token = task / kRowTasks / arguments.heads;
        const Work work{.first_token = from_lane(sequence.first_token) + token,
                        .tokens = 1,
                        .first_head = static_cast<int>(task / kRowTasks) - token * arguments.heads,
                        .heads = 1,
                        .splits = from_lane(spreader.segments),
                        .first_slot = from_lane(spreader.first_slot) + token};
        fold_row(arguments, work, from_lane(sequence.tokens),
                 4 * (task % kRowTasks * kWarpSize + lane_index()));
      }
    }
  }

 private:
  static __forceinline__ void fold_row(const Arguments& arguments, const Work& work, int slot_step,
                                       int wanted_column) {
    constexpr int kAtOnce = 8;
    const int column = min(wanted_column, kTiling.value_dim - 4);
    RowStatistics total{kNoReference, 0};
    float4 accum[1] = {};
#pragma unroll 1
    for (int first = 0; first < work.splits; first += kAtOnce) {
      RowStatistics sums[kAtOnce];
      float4 values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = work.first_slot + min(first + i, work.splits - 1) * slot_step;
        const float* row = spread_row<kTiling>(arguments, slot, work.first_head);
        sums[i] = *reinterpret_cast<const RowStatistics*>(row + kTiling.value_dim);
        values[i] = *reinterpret_cast<const float4*>(row + column);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        RowStatistics next = total;
        const Fold fold(next, sums[i]);
        const auto [x, y, z, w] = accum[0];
        const float4 folded{fold(x, values[i].x), fold(y, values[i].y), fold(z, values[i].z),
                            fold(w, values[i].w)};
        if (first + i < work.splits) total = next, accum[0] = folded;
      }
    }
    Rows<kTiling, Element, false>(arguments, work, Place<kTiling>(0))
        .store_columns(0, column, accum, total, column == wanted_column);
  }
};

}  // namespace sluice::device::attention
