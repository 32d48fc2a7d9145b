#pragma once

// A mask is a policy of the attention kernel, with WindowMask's members. The schedulers ask which
// keys need loading, and the softmax has it hide scores in the tiles that it does not see whole.

#include "attention/kernels/shared_storage.cuh"
#include "device/floats.cuh"

namespace sluice::device::attention {

/// A bit for each of the 32 keys from `first` on that is in the range.
inline uint32_t bits_of(KeyRange range, int first) {
  const auto before = [&](int end) { return __funnelshift_lc(~0U, 0, max(end - first, 0)); };
  return before(range.end) & ~before(range.begin);
}

/// For this lane's two of the 8 values from `first` on. Zero times a NaN would not be zero.
inline uint32_t live_mask(KeyRange live, int first) {
  const auto is_live = [&](int key) { return key >= live.begin && key < live.end; };
  const int key = first + lane_index() % 4 * 2;
  return (is_live(key) ? 0xFFFF : 0) | (is_live(key + 1) ? 0xFFFF0000 : 0);
}

/// Each query sees a range of keys around its own: causal, sliding-window or full attention. Unless
/// kChunk is 0, the range also starts no earlier than the query's chunk.
template <int kChunk>
struct WindowMask {
  KeyRange common;  ///< What every row of the work sees.

  /// A range that holds all that the queries aligned with keys `first` to `last` see.
  static KeyRange visible(const Batch& batch, int first, int last, int keys) {
    const KeyRange range = batch.visible(first, last, keys);
    return kChunk > 0 ? within_chunk(range, first, kChunk) : range;
  }
  /// About the most keys that a query sees.
  static int reach(const Batch& batch) {
    return kChunk > 0 ? min(batch.behind, kChunk) : batch.behind + batch.ahead;
  }

  static WindowMask of(const Arguments& arguments, const Work& work) {
    return {
        visible(arguments.batch, work.position + work.tokens - 1, work.position, work.live.end)};
  }

  /// Before a tile's scores are computed: starts any loads that apply() needs.
  template <int kKeys>
  void look_ahead(const Arguments& /*arguments*/, const Work& /*work*/, int /*first_key*/) {}

  /// For scores in any other layout: whether all rows see those keys, and else a row's bits.
  [[nodiscard]] bool sees_all(int first_key, int keys) const {
    return first_key >= common.begin && first_key + keys <= common.end;
  }
  static uint32_t seen_by(const Arguments& arguments, const Work& work, Row row, int first_key) {
    const int position = work.position + row.token;
    return bits_of(visible(arguments.batch, position, position, work.live.end), first_key);
  }

  /// To a warp's scores, in Softmax's layout. It must also hide the keys that are not live.
  template <int kScores>
  __forceinline__ void apply(const Arguments& arguments, const Work& work, int first_row,
                             int first_key, float (&scores)[kScores]) const {
    if (first_key + 2 * kScores > common.end)
      hide<false>(arguments, work, first_row, first_key, scores);
    if (first_key < common.begin) hide<true>(arguments, work, first_row, first_key, scores);
  }

 private:
  template <bool kBehind, int kScores>
  static __forceinline__ void hide(const Arguments& arguments, const Work& work, int first_row,
                                   int first_key, float (&scores)[kScores]) {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = work.position + Row(arguments, first_row + lane / 4 + 8 * half).token;
      const KeyRange seen = visible(arguments.batch, position, position, work.live.end);
      const int edge = (kBehind ? seen.begin : seen.end) - first_key - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        if ((i / 2 * 8 + i % 2 < edge) == kBehind) {
          scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
        }
      }
    }
  }
};

/// Sparse attention: a query sees the entries of its list that are not -1.
struct ListMask {
  int slots[2];  ///< Of a warp's keys, a lane to each.

  static KeyRange visible(const Batch& /*batch*/, int /*first*/, int /*last*/, int keys) {
    return {0, keys};
  }
  static ListMask of(const Arguments& /*arguments*/, const Work& /*work*/) { return {}; }

  template <int kKeys>
  void look_ahead(const Arguments& arguments, const Work& work, int first_key) {
    static_assert(kKeys <= 2 * kWarpSize);
    const uint32_t* list = arguments.page_table + work.origin * arguments.table_stride;
#pragma unroll
    for (int round = 0; round < divide_up(kKeys, kWarpSize); ++round) {
      const int key = first_key + round * kWarpSize + lane_index();
      slots[round] = key < work.live.end ? static_cast<int>(list[key]) : -1;
    }
  }

  template <int kScores>
  __forceinline__ void apply(const Arguments& /*arguments*/, const Work& /*work*/,
                             int /*first_row*/, int /*first_key*/, float (&scores)[kScores]) const {
    constexpr int kRoundScores = kScores < 16 ? kScores : 16;
#pragma unroll
    for (int round = 0; round < kScores / kRoundScores; ++round) {
      const uint32_t padding = __ballot_sync(kAllLanes, slots[round] == -1);
      if (padding == 0) continue;
      const uint32_t own = padding >> lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kRoundScores; ++i) {
        if (own >> i / 4 * 8 + i % 2 & 1) scores[round * kRoundScores + i] = minus_infinity();
      }
    }
  }
};

}  // namespace sluice::device::attention
