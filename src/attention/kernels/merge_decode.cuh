#pragma once

// Decode's split-KV merge, where every microsecond shows. A block's warps add their accumulators in
// shared memory. If other blocks share the sequence, each sends its total as flag-in-data, and
// those that have nothing else to do stay to add a slice of the rows each.

#include "attention/kernels/rows.cuh"
#include "device/grid_sync.cuh"

namespace sluice::device::attention {

/// A block may wait for others only once they all run. By thread 0 of each, after the wait.
struct Attendance {
  uint32_t* count;
  uint32_t missing = 1;

  void sign_in() const {
    if (threadIdx.x == 0) count_in(count, gridDim.x * gridDim.y);
  }
  /// Its answer need not be waited for until is_complete().
  void ask() {
    if (threadIdx.x == 0) missing = poll(count);
  }
  bool is_complete() const { return missing == 0 || poll(count) == 0; }
};

template <Tiling kTiling, class Element, bool kAdjacent>
class DecodeMerger : Rows<kTiling, Element, kAdjacent> {
  using Base = Rows<kTiling, Element, kAdjacent>;
  using Base::arguments, Base::work, Base::place, Base::kDim, Base::kPartialFloats;

 public:
  using Base::Base;

  /// With many rows, instructions cost more than latency, so a lane takes more at a time.
  static constexpr int kQuads = kTiling.verifies() ? 4 : 1;
  static constexpr uint32_t kRowUnits = kDim / 4 / kQuads;

  /// Consecutive columns of a row, with that row's reference and sum.
  struct Unit {
    float4 accum[kQuads];
    float2 statistics;
  };

  /// `scratch` is a stage that all warps have done with.
  template <class Release>
  __forceinline__ void finish(const typename Base::Accumulators& accum,
                              const RowStatistics (&rows)[2], const Attendance& attendance,
                              float* scratch, const Release& release_scratch) const {
    static_assert(kWarps * kPartialFloats * 4 <= kTiling.stage_bytes());
    RowStatistics* statistics = SharedMemory<kTiling>::statistics();
    const auto leave = [&] SLUICE_INLINE {
      sync();
      this->leave(accum, rows, scratch + place.along_keys * kPartialFloats,
                  statistics + place.along_keys * kWarpRows);
    };
    const auto total_of = [&](uint32_t unit)
                              SLUICE_INLINE { return add_warps(scratch, statistics, unit); };
    merge(attendance, leave, total_of, release_scratch);
  }

  /// Each warp leaves its accumulators in shared memory, where total_of() adds up a unit.
  template <class Leave, class TotalOf, class Release>
  __forceinline__ void merge(const Attendance& attendance, const Leave& leave,
                             const TotalOf& total_of, const Release& release_scratch) const {
    const int splits = work.splits;
    const int units = min(work.tokens * arguments.pack, kTiling.rows()) * kRowUnits;
    // The count is of arrivals and, in its upper half, of those that stay.
    uint32_t* count = arguments.arrivals + work.first_slot;
    uint32_t before = 0;
    bool stays = false;
    if (splits > 1 && threadIdx.x == 0) {
      stays = work.is_last && attendance.is_complete();
      before = add_unordered(count, 1 + (stays << 16));
    }

    leave();
    sync();
#pragma unroll 1
    for (uint32_t unit = threadIdx.x; unit < units; unit += kThreads) {
      const Unit total = total_of(unit);
      if (splits == 1) {
        store(unit, total, true);
      } else {
        unroll<kQuads>([&](auto quad) {
          send(accum_of(work.split) + unit + quad * kUnits, total.accum[quad]);
        });
        send(statistics_of(work.split) + unit, total.statistics);
      }
    }
    release_scratch();
    if (splits == 1) return;

    // The last to arrive knows that the others are about to send, and takes what is left.
    int2& share = *SharedMemory<kTiling>::merge_share();
    if (threadIdx.x == 0) {
      const int each = divide_up(units, splits);
      const int begin = before / 0x10000 * each;
      const bool is_last = before % 0x10000 == splits - 1;
      if (is_last) *count = 0;
      share = {begin, min(is_last ? units : stays ? begin + each : 0, units)};
    }
    sync();
    add_splits(share.x, share.y);
  }

 private:
  static constexpr int kWarps = kTiling.warps_keys;
  static constexpr int kThreads = kTiling.consumer_threads();
  static constexpr int kSplitsPerLane = kMostDecodeSplits / kWarpSize;
  static constexpr int kUnits = kTiling.rows() * kRowUnits;
  static constexpr int kSlot = kTiling.warps_rows * kTiling.slot_floats();

  static void sync() { sync_consumers<kThreads>(); }

  [[nodiscard]] float4* accum_of(int split) const {
    return reinterpret_cast<float4*>(arguments.partial_sums +
                                     int64_t{work.first_slot + split} * kSlot);
  }
  [[nodiscard]] float2* statistics_of(int split) const {
    return reinterpret_cast<float2*>(accum_of(split) + kQuads * kUnits);
  }

  template <int kCount>
  static __forceinline__ float largest_reference(const Unit (&units)[kCount]) {
    float reference = units[0].statistics.x;
    unroll<kCount>([&](auto i) { reference = fmaxf(reference, units[i].statistics.x); });
    return reference;
  }

  template <int kCount>
  static __forceinline__ Unit add(const Unit (&units)[kCount], float reference) {
    Unit total{{}, {reference, 0}};
    unroll<kCount>([&](auto i) {
      const float weight = fast_exp2(units[i].statistics.x - reference);
      total.statistics.y = fmaf(weight, units[i].statistics.y, total.statistics.y);
      unroll<kQuads>(
          [&](auto quad) { add_weighted(total.accum[quad], weight, units[i].accum[quad]); });
    });
    return total;
  }

  static __forceinline__ Unit add_warps(const float* scratch, const RowStatistics* statistics,
                                        uint32_t unit) {
    const int row = unit / kRowUnits;
    Unit units[kWarps];
    unroll<kWarps>([&](auto warp) {
      const auto [reference, sum] = statistics[warp * kWarpRows + row];
      units[warp] = {
          {*reinterpret_cast<const float4*>(scratch + warp * kPartialFloats +
                                            Base::partial_offset(row, unit % kRowUnits * 4))},
          {reference, sum}};
    });
    return add(units, largest_reference(units));
  }

  /// A few neighbouring lanes take a unit, each from a few splits. The order of the sum depends
  /// only on the number of splits.
  __forceinline__ void add_splits(int begin, int end) const {
    const int shift = 32 - __clz((work.splits - 1) / kSplitsPerLane);
    const int first_split = (threadIdx.x & (1 << shift) - 1) * kSplitsPerLane;
#pragma unroll 1
    for (int first = begin + (threadIdx.x / kWarpSize * kWarpSize >> shift); first < end;
         first += kThreads >> shift) {
      const int unit = first + (lane_index() >> shift);
      const int count = unit < end ? work.splits - first_split : 0;
      float4* accum = accum_of(first_split) + unit;
      float2* statistics = statistics_of(first_split) + unit;
      Unit units[kSplitsPerLane];
      const auto for_each_part = [&](const auto& visit) SLUICE_INLINE {
        unroll<kSplitsPerLane>([&](auto i) SLUICE_INLINE {
          unroll<kQuads>([&](auto quad) SLUICE_INLINE {
            visit(i < count, accum + i * (kSlot / 4) + quad * kUnits, units[i].accum[quad]);
          });
          visit(i < count, statistics + i * (kSlot / 2), units[i].statistics);
        });
      };
      unroll<kSplitsPerLane>([&](auto i) {
        unroll<kQuads>([&](auto quad) { units[i].accum[quad] = {-0.0f, -0.0f, -0.0f, -0.0f}; });
        units[i].statistics = {kNoReference, -0.0f};
      });
      for (uint32_t least = 0; least == 0;) {
        for_each_part([](bool exists, auto* place, auto& part) { poll_if(exists, place, part); });
        least = 1;
        for_each_part([&](bool, auto*, auto& part) { least = min(least, least_bits(part)); });
      }

      float reference = largest_reference(units);
#pragma unroll 1
      for (int bit = 1; bit < 1 << shift; bit *= 2) {
        reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
      }
      Unit total = add(units, reference);
#pragma unroll 1
      for (int bit = 1; bit < 1 << shift; bit *= 2) {
        const auto join = [&](float& value) { value += __shfl_xor_sync(kAllLanes, value, bit); };
        unroll<kQuads>([&](auto quad) {
          float4& own = total.accum[quad];
          join(own.x), join(own.y), join(own.z), join(own.w);
        });
        join(total.statistics.y);
      }
      store(min(unit, end - 1), total, unit < end && first_split == 0);
      for_each_part([](bool exists, auto* place, auto&) { clear_if(exists, place); });
    }
  }

  static void clear_if(bool condition, float4* place) {
    store_if(condition, place, float2{}, float2{});
  }
  static void clear_if(bool condition, float2* place) { store_if(condition, place, float2{}); }

  __forceinline__ void store(uint32_t unit, const Unit& total, bool is_own) const {
    this->store_columns(unit / kRowUnits, unit % kRowUnits * 4 * kQuads, total.accum,
                        {total.statistics.x, total.statistics.y}, is_own);
  }
};

}  // namespace sluice::device::attention
