#pragma once

// The consumers' loop for sequences of up to 64 rows, as when drafts are verified. It is decode
// with several row groups, which read each tile from memory once. A warp keeps its 16 queries in
// registers, and the warps of a row group take turns at 32 keys. Each work deals out the twelve
// warps anew, so that those with rows are spread evenly over the SM's four schedulers.

#include "attention/kernels/warp_loop.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct VerifyLoop {
  using Shared = SharedMemory<kTiling>;
  using Warp = WarpLoop<kTiling, Element, Mask>;
  using Merger = DecodeMerger<kTiling, Element, Warp::kIsFp8>;
  /// E4M3 widens to f16 in a quarter of the instructions that bf16 takes.
  using Operand = Choose<Warp::kIsFp8, F16, Element>;
  static constexpr bool kConvertsQueries = Warp::kIsFp8 && Element::kIsBF16;
  static constexpr int kKeys = Warp::kKeys;
  static constexpr int kSteps = kTiling.head_dim / 16;
  static constexpr int kMostWays = 4;
  static constexpr int kPitch = kTiling.scratch_pitch();

  const Arguments& arguments;
  int warp;
  typename Shared::Queries queries = Shared::Queries::start();
  typename Shared::Keys keys = Shared::Keys::start();
  typename Shared::Values values = Shared::Values::start();
  uint32_t own_queries[kSteps][4];
  float query_scales[2];
  typename Warp::WarpSoftmax softmax;
  float accum[kTiling.value_dim / 2];

  __forceinline__ void run() {
    Attendance attendance{&arguments.tile_counter->blocks_started};
    attendance.sign_in();
#pragma unroll 1
    for (auto works = Shared::Works::start();; works.pop()) {
      const Work& work = Shared::next_work(works);
      if (work.tiles == 0) return;
      const int rows = work.tokens * arguments.pack;
      // The warps in a row group.
      const int ways = rows > 3 * kWarpRows ? 3 : kMostWays;
      const int row_group = ways == 3 ? warp / 3 : warp / kMostWays;
      const int first_row = row_group * kWarpRows;
      take_queries(first_row);
      attendance.ask();
      attend(work, first_row, first_row < rows ? warp - row_group * ways : kNoLimit, ways);
      if constexpr (Warp::kIsFp8) Warp::interleave(accum);
      Merger(arguments, work, Place<kTiling>(0))
          .merge(
              attendance, [&] SLUICE_INLINE { leave(rows - first_row); },
              [&](uint32_t unit) SLUICE_INLINE { return add_ways(unit, ways); }, [] {});
    }
  }

 private:
  __forceinline__ void take_queries(int first_row) {
    queries.wait_until_full();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      Warp::load_query(own_queries[step], queries.buffer(), first_row, step);
    queries.pop();
    if constexpr (kConvertsQueries) convert_queries(0), convert_queries(1);
  }

  /// A power of two takes a row's largest to the top of f16, where all within 2^31 of it are exact.
  __forceinline__ void convert_queries(int half) {
    const auto word = [&](int i) -> uint32_t& { return own_queries[i / 2][i % 2 * 2 + half]; };
    const auto low = [&](int i) { return BF16::to_float(word(i)); };
    const auto high = [&](int i) { return BF16::to_float(word(i) >> 16); };
    float largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      largest = fmaxf(largest, fmaxf(fabsf(low(i)), fabsf(high(i))));
    const uint32_t exponent = (max_over_lanes<4>(__float_as_uint(largest)) >> 23) - 14;
    const float factor = __uint_as_float(254 - exponent << 23);
    query_scales[half] = __uint_as_float(exponent << 23);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) word(i) = F16::pair(low(i) * factor, high(i) * factor);
  }

  /// `turn` counts the runs of 32 keys before this warp's next.
  __forceinline__ void attend(const Work& work, int first_row, int turn, int ways) {
    constexpr int kTurns = kTiling.keys / kKeys;
    static_assert(kTurns <= 3);
    const Mask mask = Mask::of(arguments, work);
    softmax = {};
#pragma unroll
    for (float& value : accum) value = 0;
    int first_key = work.first_key;
#pragma unroll 1
    for (int left = work.tiles; left > 0; --left, first_key += kTiling.keys, turn -= kTurns) {
      keys.wait_until_full();
      if (turn < kTurns) {
        attend_to(work, mask, first_row, first_key + turn * kKeys, turn * kKeys);
        turn += ways;
      } else {
        keys.pop();
        values.wait_until_full();
      }
      values.pop();
    }
  }

  __forceinline__ void attend_to(const Work& work, const Mask& mask, int first_row, int first_key,
                                 int in_tile) {
    float scores[kKeys / 2] = {};
    Warp::template multiply_keys<Operand>(scores, keys.buffer() + Warp::key_offset(in_tile & -8, 0),
                                          [&](uint32_t(&a)[4], int step) SLUICE_INLINE {
#pragma unroll
                                            for (int i = 0; i < 4; ++i) a[i] = own_queries[step][i];
                                          });
    keys.pop();
#pragma unroll
    for (int i = 0; kConvertsQueries && i < kKeys / 2; ++i) scores[i] *= query_scales[i / 2 % 2];
    softmax.weigh(arguments, work, mask, first_row, first_key, scores).apply(accum);
    uint32_t weights[kKeys / 4];
    Warp::WarpSoftmax::template round<Operand>(scores, weights);
    const uint32_t own_values = values.buffer() + Warp::value_offset(in_tile & -8, 0);
    const KeyRange live{work.live.begin - first_key, work.live.end - first_key};
    values.wait_until_full();
    if (kTiling.tma && (live.begin > 0 || live.end < kKeys)) {
      Warp::multiply_values(accum, weights, own_values, 0, live);
    } else {
      Warp::template multiply_values<false>(accum, weights, own_values, 0, {});
    }
  }

  /// Row by row, with a pitch that spreads a store over all banks.
  __forceinline__ void leave(int rows) const {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const float sum = sum_over_lanes<4>(softmax.rows[half].sum);
      if (row >= rows) continue;
      const int line = warp * kWarpRows + row;
      if (lane % 4 == 0) Shared::statistics()[line] = {softmax.rows[half].reference, sum};
#pragma unroll
      for (int group = 0; group < kTiling.value_dim / 16; ++group) {
        float* columns = Shared::scratch() + line * kPitch + 16 * group;
        const float* own = accum + 8 * group + 2 * half;
        if constexpr (Warp::kIsFp8) {
          reinterpret_cast<float4*>(columns)[lane % 4] = {own[0], own[1], own[4], own[5]};
        } else {
          reinterpret_cast<float2*>(columns)[lane % 4] = {own[0], own[1]};
          reinterpret_cast<float2*>(columns)[lane % 4 + 4] = {own[4], own[5]};
        }
      }
    }
  }

  static __forceinline__ auto add_ways(uint32_t unit, int ways) {
    const uint32_t row = unit / Merger::kRowUnits;
    typename Merger::Unit units[kMostWays];
    unroll<kMostWays>([&](auto way) {
      units[way] = {{}, {kNoReference, 0}};
      if (way >= ways) return;
      const int line = (row / kWarpRows * ways + way) * kWarpRows + row % kWarpRows;
      const RowStatistics statistics = Shared::statistics()[line];
      units[way] = {reinterpret_cast<const float4*>(Shared::scratch() +
                                                    line * kPitch)[unit % Merger::kRowUnits],
                    {statistics.reference, statistics.sum}};
    });
    return Merger::add(units);
  }
};

}  // namespace sluice::device::attention
