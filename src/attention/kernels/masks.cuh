#pragma once

// A mask is a policy of the attention kernel, with WindowMask's members. The schedulers ask which
// keys need loading, and the softmax has it hide scores in the tiles that it does not see whole.

#include "attention/kernels/shared_storage.cuh"
#include "device/floats.cuh"

namespace sluice::device::attention {

/// Each query sees a range of keys around its own: causal, sliding-window or full attention.
struct WindowMask {
  KeyRange common;  ///< What every row of the work sees.

  /// A range that holds all that the queries aligned with keys `first` to `last` see.
  static KeyRange visible(const Batch& batch, int first, int last, int keys) {
    return batch.visible(first, last, keys);
  }
  /// About the most keys that a query sees.
  static int reach(const Batch& batch) { return batch.behind + batch.ahead; }

  static WindowMask of(const Arguments& arguments, const Work& work) {
    return {arguments.batch.visible(work.position + work.tokens - 1, work.position, work.live.end)};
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
      const KeyRange seen = arguments.batch.visible(position, position, work.live.end);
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

}  // namespace sluice::device::attention
