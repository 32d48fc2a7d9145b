#pragma once

// The split-KV merge of MLA with wgmma, whose 64 rows are too many for flag-in-data. Each split
// leaves its accumulators as scaled f16, which halves what L2 must carry, and counts itself in.
// Those that have nothing else to do stay, and add a share of the rows each.

#include "attention/kernels/merge_decode.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element>
class LatentMerger {
  using GroupRows = Rows<kTiling, Element, false>;
  /// A unit is what a lane has of 32 columns of a row. A warpgroup has half of a row's.
  static constexpr int kHalfUnits = kTiling.value_dim / 16;
  static constexpr int kThreads = kTiling.consumer_threads();

  struct Partials {
    uint4 units[2 * kTiling.rows()][kHalfUnits];
    /// The row's reference and sum, and what this half's units are to be multiplied by.
    float4 statistics[2 * kTiling.rows()];
  };
  static_assert(sizeof(Partials) == 4 * kTiling.warps_rows * kTiling.slot_floats());

  /// The bytes of a work's counter.
  enum : uint32_t { kArrived = 1, kStays = 1 << 8, kLeft = 1 << 16 };

 public:
  LatentMerger(const Arguments& arguments, const Work& work) : arguments(arguments), work(work) {}

  /// By a warp of the warpgroup that has that side of the columns.
  __forceinline__ void finish(const typename GroupRows::Accumulators& accum,
                              const RowStatistics (&rows)[2], int warp, int side) const {
    const GroupRows own(arguments, work, Place<kTiling>(2 * warp + side));
    if (own.row_count() <= 0) return;
    if (work.splits == 1) return own.store(accum, rows);
    Partials& partials = *partials_of(work.split);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int i) { return accum[i / 2 * 4 + 2 * half + i % 2]; };
      float largest = 0x1p-100f;
#pragma unroll
      for (int i = 0; i < 2 * kHalfUnits; ++i) largest = fmaxf(largest, fabsf(value(i)));
      const uint32_t step = (max_over_lanes<4>(__float_as_uint(largest)) >> 23) - 14;
      const float factor = __uint_as_float(254 - step << 23);
      const float sum = sum_over_lanes<4>(rows[half].sum);
      const int row = lane_index() / 4 + 8 * half;
      if (row >= own.row_count()) continue;
      const int line = 2 * (warp * kWarpRows + row) + side;
      if (lane_index() % 4 == 0)
        partials.statistics[line] = {rows[half].reference, sum, __uint_as_float(step << 23), 0};
      const auto pair = [&](int i) { return F16::pair(value(i) * factor, value(i + 1) * factor); };
#pragma unroll
      for (int i = 0; i < kHalfUnits; i += 4) {
        partials.units[line][i + lane_index() % 4] = {pair(2 * i), pair(2 * i + 2), pair(2 * i + 4),
                                                      pair(2 * i + 6)};
      }
    }
  }

  /// By all consumers, after finish() of a work that is split.
  __forceinline__ void merge(const Attendance& attendance) const {
    uint32_t* count = arguments.arrivals + work.first_slot;
    int2& share = *SharedMemory<kTiling>::merge_share();
    uint32_t departure = 0;
    const bool stays = threadIdx.x == 0 && work.is_last && attendance.is_complete();
    sync_consumers<kThreads>();
    // A whole warp waits. After a loop in one lane, ptxas would take the main loop to diverge too.
    if (warp_index() == 0) {
      const uint32_t own = __any_sync(kAllLanes, stays) ? kArrived + kStays : kArrived;
      const uint32_t before = threadIdx.x == 0 ? add_in_order(count, own) : 0;
      uint32_t now = __shfl_sync(kAllLanes, before, 0) + own;
      // The last to arrive helps only if nobody stays.
      const bool is_alone = now == work.splits;
      while (__any_sync(kAllLanes, own > kArrived && now % kStays != work.splits))
        now = poll_in_order(count);
      const int sharers = stays ? static_cast<int>(now % kLeft / kStays) : is_alone;
      if (threadIdx.x == 0) share = {static_cast<int>(before / kStays), sharers};
      if (threadIdx.x == 0 && sharers > 0) departure = add_unordered(count, kLeft);
    }
    sync_consumers<kThreads>();
    const auto [rank, sharers] = share;
    if (!__any_sync(kAllLanes, sharers > 0)) return;
    if (work.splits <= 16) {
      add_share<4, 4>(rank, sharers);
    } else {
      add_share<1, 16>(rank, sharers);
    }
    if (threadIdx.x == 0 && departure / kLeft + 1 == sharers) *count = 0;
  }

 private:
  [[nodiscard]] Partials* partials_of(int split) const {
    return reinterpret_cast<Partials*>(arguments.partial_sums) + work.first_slot + split;
  }

  /// A lane's task is kUnits of half a row, in kSplits splits. Lanes further on have the other
  /// splits, so the order of the sum depends only on their number.
  template <int kUnits, int kSplits>
  __forceinline__ void add_share(int rank, int sharers) const {
    constexpr int kLineTasks = kHalfUnits / kUnits;
    const int splits = work.splits;
    const int width = 1 << __clz((splits - 1) / kSplits) - 27;
    const int first_split = (lane_index() >> __ffs(width) - 1) * kSplits;
    const Partials* partials = partials_of(first_split);
    const int tasks = work.tokens * arguments.pack * 2 * kLineTasks;
#pragma unroll 1
    for (int first = (warp_index() * sharers + rank) * width; first < tasks;
         first += kThreads / kWarpSize * sharers * width) {
      const int wanted = first + (lane_index() & width - 1);
      const uint32_t line = min(wanted, tasks - 1) / kLineTasks;
      const uint32_t first_unit = wanted % kLineTasks;
      uint4 units[kSplits][kUnits] = {};
      float4 statistics[kSplits];
      RowStatistics total{kNoReference, 0};
      unroll<kSplits>([&](auto i) SLUICE_INLINE {
        statistics[i] = {kNoReference};
        if (first_split + i >= splits) return;
        statistics[i] = partials[i].statistics[line];
        unroll<kUnits>(
            [&](auto j) { units[i][j] = partials[i].units[line][first_unit + j * kLineTasks]; });
      });
      unroll<kSplits>([&](auto i) { total.reference = fmaxf(total.reference, statistics[i].x); });
#pragma unroll 1
      for (int bit = width; bit < kWarpSize; bit *= 2)
        total.reference = fmaxf(total.reference, __shfl_xor_sync(kAllLanes, total.reference, bit));
      float accum[kUnits][8] = {};
      unroll<kSplits>([&](auto i) SLUICE_INLINE {
        const float weight = fast_exp2(statistics[i].x - total.reference);
        total.sum = fmaf(weight, statistics[i].y, total.sum);
        unroll<kUnits>([&](auto j) { add_unit(accum[j], weight * statistics[i].z, units[i][j]); });
      });
#pragma unroll 1
      for (int bit = width; bit < kWarpSize; bit *= 2) {
        const auto join = [&](float& value) { value += __shfl_xor_sync(kAllLanes, value, bit); };
        join(total.sum);
        unroll<8 * kUnits>([&](auto i) { join(accum[i / 8][i % 8]); });
      }
      store(line, first_unit, accum, total, wanted < tasks && first_split == 0);
    }
  }

  static __forceinline__ void add_unit(float (&accum)[8], float weight, const uint4& unit) {
    const uint32_t words[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      accum[i] = fmaf(weight, F16::to_float(words[i / 2] >> i % 2 * 16), accum[i]);
  }

  template <int kUnits>
  __forceinline__ void store(uint32_t line, uint32_t first_unit, const float (&accum)[kUnits][8],
                             RowStatistics total, bool is_own) const {
    const GroupRows rows(arguments, work, Place<kTiling>(0));
    const Row row(arguments, line / 2);
    const bool exists = is_own && row.is_in(work);
    const float factor = rows.conclude(row, total, exists && line % 2 + first_unit == 0);
    const bool odd = first_unit % 2 == 1;
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) {
      const uint32_t unit = line % 2 * kHalfUnits + first_unit + i / 2 * (kHalfUnits / kUnits);
      const float* own = accum[i / 2] + i % 2 * 4;
      const uint32_t first = Element::pair(own[0] * factor, own[1] * factor);
      const uint32_t second = Element::pair(own[2] * factor, own[3] * factor);
      // Neighbours swap a word, as in Rows::store().
      const uint32_t theirs = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
      const int column = unit / 4 * 32 + i % 2 * 16 + unit % 2 * 8 + unit / 2 % 2 * 4;
      store_if(exists && rows.has_column(column), rows.output(row) + column, odd ? theirs : first,
               odd ? second : theirs);
    }
  }

  const Arguments& arguments;
  const Work& work;
};

}  // namespace sluice::device::attention
