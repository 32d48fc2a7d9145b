#pragma once

// The online softmax of a warpgroup whose scores are transposed. A warp has 16 of 64 keys. Lane
// 4g + t has its keys g and g + 8, and rows 2t and 2t + 1 of each 8.

#include "attention/kernels/softmax.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, int kRows>
class TransposedSoftmax {
 public:
  static constexpr int kScores = kRows / 2;

  static constexpr int own_row(int score) { return score / 4 * 2 + score % 2; }
  static int row_of(int own) { return own / 2 * 8 + lane_index() % 4 * 2 + own % 2; }

  __forceinline__ TransposedSoftmax() {
    unroll<kOwnRows>([&](auto i) { rows_[i] = {kNoReference, 0}; });
  }

  /// Turns scores into weights, and corrects the accumulators. It is a barrier of the warpgroup.
  template <int kTiles>
  __forceinline__ void weigh(const Arguments& arguments, const Work& work, const auto& mask,
                             int warp, int first_key, float query_scale, float (&scores)[kScores],
                             float (&accum)[kTiles][kScores]) {
    if constexpr (kTiling.soft_cap) {
#pragma unroll
      for (float& score : scores) score = capped(score, arguments.cap_factor * query_scale);
    }
    if (__any_sync(kAllLanes, !mask.sees_all(first_key + 16 * warp, 16)))
      hide(arguments, work, mask, first_key + 16 * warp, scores);

    // Zero would turn a hidden score into NaN.
    const float factor = kTiling.soft_cap ? arguments.logit_factor
                                          : fmaxf(arguments.logit_factor * query_scale, 0x1p-126f);
    float excess[2] = {};
    unroll<kOwnRows>([&](auto i) {
      excess[i % 2] = fmaxf(excess[i % 2], fmaf(largest(scores, i), factor, -rows_[i].reference));
    });
    const bool moves = named_barrier_vote<kThreads>(NamedBarrier::Consumers, 2,
                                                    fmaxf(excess[0], excess[1]) > kHeadroom);
    if (__any_sync(kAllLanes, moves)) move_references(warp, factor, scores, accum);
    unroll<kScores>([&](auto i) {
      RowStatistics& row = rows_[own_row(i)];
      scores[i] = fast_exp2(fmaf(scores[i], factor, -row.reference));
      row.sum += scores[i];
    });
  }

  /// In shared memory, for total_of().
  __forceinline__ void leave(int warp) const {
    unroll<kOwnRows>([&](auto i) {
      const float sum = over_keys(rows_[i].sum, [](float a, float b) { return a + b; });
      if (lane_index() < 4) shared().of_warps[row_of(i)][warp] = sum;
      if (threadIdx.x < 4) shared().references[row_of(i)] = rows_[i].reference;
    });
  }

  /// A row's reference and sum.
  static float2 total_of(int row) {
    const auto [x, y, z, w] = of_warps(row);
    return {shared().references[row], x + y + (z + w)};
  }

 private:
  static constexpr int kOwnRows = kRows / 4;
  static constexpr int kThreads = 4 * kWarpSize;

  /// It follows the weights.
  struct Exchange {
    float of_warps[kTiling.rows()][4];
    float references[kTiling.rows()];
  };
  static_assert(kTiling.rows() * kChunkBytes + sizeof(Exchange) == kTiling.scratch_bytes());

  static Exchange& shared() {
    return *shared_pointer<Exchange>(SharedMemory<kTiling>::scratch() +
                                     kTiling.rows() * kChunkBytes);
  }
  static float4 of_warps(int row) {
    return *reinterpret_cast<const float4*>(shared().of_warps[row]);
  }
  static __forceinline__ float largest(const float (&scores)[kScores], int own) {
    return fmaxf(scores[own / 2 * 4 + own % 2], scores[own / 2 * 4 + own % 2 + 2]);
  }
  static __forceinline__ float over_keys(float value, const auto& join) {
#pragma unroll
    for (int bit = 4; bit < kWarpSize; bit *= 2)
      value = join(value, __shfl_xor_sync(kAllLanes, value, bit));
    return value;
  }

  /// A lane asks the mask about one row of each 32.
  static __forceinline__ void hide(const Arguments& arguments, const Work& work, const auto& mask,
                                   int first_key, float (&scores)[kScores]) {
    const int lane = lane_index();
    uint32_t seen = 0;
#pragma unroll 1
    for (int first = 0; first < kRows; first += kWarpSize)
      seen |= (mask.seen_by(arguments, work, Row(arguments, first + lane), first_key) & 0xFFFF)
              << first / 2;
    unroll<8>([&](auto own) SLUICE_INLINE {
      const uint32_t bits = __shfl_sync(kAllLanes, seen, row_of(own)) >> lane / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int score = i / 2 * 16 + own / 2 * 4 + i % 2 * 2 + own % 2;
        if (score < kScores && (bits >> 8 * i & 1) == 0) scores[score] = minus_infinity();
      }
    });
  }

  template <int kTiles>
  __forceinline__ void move_references(int warp, float factor, const float (&scores)[kScores],
                                       float (&accum)[kTiles][kScores]) {
    unroll<kOwnRows>([&](auto i) {
      const float top = over_keys(largest(scores, i), [](float a, float b) { return fmaxf(a, b); });
      if (lane_index() < 4) shared().of_warps[row_of(i)][warp] = factor * top;
    });
    sync_consumers<kThreads>();
    unroll<kOwnRows>([&](auto i) SLUICE_INLINE {
      const float4 tops = of_warps(row_of(i));
      const float reference =
          fmaxf(rows_[i].reference, fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)));
      const float correction = fast_exp2(rows_[i].reference - reference);
      rows_[i] = {reference, rows_[i].sum * correction};
      unroll<2 * kTiles>(
          [&](auto j) { accum[j / 2][i / 2 * 4 + i % 2 + j % 2 * 2] *= correction; });
    });
  }

  /// Until the end, each lane adds only its own keys.
  RowStatistics rows_[kOwnRows];
};

}  // namespace sluice::device::attention
