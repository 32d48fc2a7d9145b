#pragma once

// Prefill's split-KV merge. Each KV split leaves its accumulators in a slot, and the last of each
// few to arrive adds those in a fixed order, until one is left.

#include "attention/kernels/rows.cuh"
#include "device/grid_sync.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, bool kAdjacent>
class PrefillMerger : Rows<kTiling, Element, kAdjacent> {
  using Base = Rows<kTiling, Element, kAdjacent>;
  using Base::arguments, Base::work, Base::place, Base::kDim, Base::kPartialFloats;

 public:
  using Base::Base;

  __forceinline__ void finish(const typename Base::Accumulators& accum,
                              const RowStatistics (&rows)[2]) const {
    const int splits = work.splits;
    if (splits == 1) return this->store(accum, rows);
    if (this->row_count() <= 0) return;
    this->leave(accum, rows, partial(work.split), merge_slot(work.split).rows[0]);
#pragma unroll 1
    for (int level = 0, step = 1; step < splits; ++level, step *= kFanIn) {
      const int first = work.split & -(step * kFanIn);
      const int count = min((splits - first - 1 >> __ffs(step) - 1) + 1, kFanIn);
      sync(false);
      if (!sync(threadIdx.x % kGroupThreads == 0 &&
                arrives_last(&merge_slot(first).arrivals[level], count)))
        return;
      combine(first, step, count, level, step * kFanIn >= splits);
    }
  }

 private:
  static constexpr int kGroupThreads = kTiling.row_group_warps() * kWarpSize;

  [[nodiscard]] int slot(int split) const {
    return (work.first_slot + split) * kTiling.warps_rows + place.row_group;
  }
  [[nodiscard]] float* partial(int split) const {
    return arguments.partial_sums + int64_t{slot(split)} * kPartialFloats;
  }
  [[nodiscard]] auto& merge_slot(int split) const { return arguments.merge_slots[slot(split)]; }

  /// A barrier for the row group. True if any thread gave true.
  bool sync(bool flag) const {
    if constexpr (kGroupThreads > kWarpSize)
      return named_barrier_vote<kGroupThreads>(NamedBarrier::RowGroup, place.row_group, flag);
    __syncwarp();
    return __any_sync(kAllLanes, flag);
  }

  /// Adds `count` splits, `step` apart, into the output or else into the first one's slot. Each
  /// thread takes a few columns of one row, and has all its reads in flight at once.
  __forceinline__ void combine(int first, int step, int count, int level, bool is_final) const {
    constexpr int kQuads = kDim >= 128 ? 4 : 2;
    constexpr uint32_t kUnits = kDim / 4 / kQuads;
    float* const partials = partial(first);
    MergeSlot* const merge_slots = &merge_slot(first);
    const uint32_t units = this->row_count() * kUnits;
#pragma unroll 1
    for (uint32_t unit = threadIdx.x % kGroupThreads; unit < units; unit += kGroupThreads) {
      const int row = unit / kUnits;
      const int column = unit % kUnits * 4 * kQuads;
      auto* own = reinterpret_cast<float4*>(partials + Base::partial_offset(row, column));
      RowStatistics rows[kFanIn];
      float4 values[kFanIn][kQuads];
      RowStatistics total{kNoReference, 0};
#pragma unroll
      for (int i = 0; i < kFanIn; ++i) {
        const int slots = min(i, count - 1) * step * kTiling.warps_rows;
        rows[i] = merge_slots[slots].rows[level][row];
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad)
          values[i][quad] = own[slots * (kPartialFloats / 4) + quad];
        total.reference = fmaxf(total.reference, rows[i].reference);
      }
      float4 accum[kQuads] = {};
#pragma unroll
      for (int i = 0; i < kFanIn; ++i) {
        if (i >= count) continue;
        const float weight = fast_exp2(rows[i].reference - total.reference);
        total.sum = fmaf(weight, rows[i].sum, total.sum);
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad)
          add_weighted(accum[quad], weight, values[i][quad]);
      }

      if (is_final) {
        this->store_columns(row, column, accum, total, true);
        continue;
      }
      if (column == 0) merge_slots->rows[level + 1][row] = total;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) own[quad] = accum[quad];
    }
  }
};

}  // namespace sluice::device::attention
