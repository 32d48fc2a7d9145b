#pragma once

// The consumers' loop with mma.sync: decode on every GPU, and prefill where wgmma cannot serve.

#include "attention/kernels/masks.cuh"
#include "attention/kernels/merge_decode.cuh"
#include "attention/kernels/merge_prefill.cuh"
#include "attention/kernels/segments.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct WarpLoop {
  using Shared = SharedMemory<kTiling>;
  static constexpr bool kIsFp8 = kTiling.cache_bytes == 1;
  static constexpr int kKeys = kTiling.keys / kTiling.warps_keys;
  static constexpr int kColumns = kTiling.value_dim / kTiling.warps_columns;
  /// Values that one load of four matrices takes from each of 16 keys.
  static constexpr int kLoadWidth = kIsFp8 ? 32 : 16;
  static constexpr bool kMergesWarps = kTiling.decodes && !kTiling.invariant;
  /// Decode's warps merge in the last tile of keys, and in its values too if that is too small.
  static constexpr bool kScratchHasValues = kTiling.warps_keys * kWarpRows * kTiling.value_dim * 4 >
                                            kTiling.tile_bytes(0);
  using WarpSoftmax = Softmax<kTiling, kKeys>;
  static uint32_t key_offset(uint32_t key, uint32_t column) {
    return Shared::template tile_offset<0>(key, column);
  }
  static uint32_t value_offset(uint32_t key, uint32_t column) {
    return Shared::template tile_offset<1>(key, column);
  }

  static __forceinline__ void run(const Arguments& arguments, int warp) {
    const Place<kTiling> place(warp);
    auto works = Shared::Works::start();
    auto queries = Shared::Queries::start();
    auto keys = Shared::Keys::start();
    auto values = Shared::Values::start();
    const uint32_t own_keys = key_offset(place.along_keys * kKeys, 0);
    const uint32_t own_values = value_offset(place.along_keys * kKeys, 0);
    Attendance attendance{&arguments.tile_counter->blocks_started};
    if constexpr (kMergesWarps) attendance.sign_in();
    SegmentMerger<kTiling, Element, kIsFp8> segments;
#pragma unroll 1
    for (;; works.pop()) {
      const Work& work = Shared::next_work(works);
      if (work.tiles == 0) return;
      Mask mask = Mask::of(arguments, work);
      const KeyRange live = work.live;
      int first_key = work.first_key + place.along_keys * kKeys;
      WarpSoftmax softmax;
      float accum[kColumns / 2] = {};
      queries.wait_until_full();
      if constexpr (kMergesWarps) attendance.ask();
#pragma unroll 1
      for (int left = work.tiles; left > 0; --left, first_key += kTiling.keys) {
        const bool is_scratch = kMergesWarps && left == 1;
        float scores[kKeys / 2] = {};
        mask.template look_ahead<kKeys>(arguments, work, first_key);
        keys.wait_until_full();
        multiply_keys(scores, queries.buffer(), place.first_row(), keys.buffer() + own_keys);
        if (!is_scratch && !kTiling.is_latent()) keys.pop();
        softmax.weigh(arguments, work, mask, place.first_row(), first_key, scores).apply(accum);
        uint32_t weights[kKeys / 4];
        WarpSoftmax::template round<Choose<kIsFp8, F16, Element>>(scores, weights);
        if constexpr (kTiling.is_latent()) {
          multiply_values(accum, weights, keys.buffer() + own_keys, place.along_columns, {});
          if (!is_scratch) keys.pop();
        } else {
          values.wait_until_full();
          multiply_values(accum, weights, values.buffer() + own_values, place.along_columns,
                          {live.begin - first_key, live.end - first_key});
          if (!is_scratch || !kScratchHasValues) values.pop();
        }
      }
      queries.pop();

      if constexpr (kIsFp8) interleave(accum);
      if constexpr (kTiling.invariant) {
        segments.finish(arguments, work, place, accum, softmax.rows);
      } else if constexpr (!kTiling.decodes) {
        PrefillMerger<kTiling, Element, kIsFp8>(arguments, work, place).finish(accum, softmax.rows);
      } else {
        const DecodeMerger<kTiling, Element, kIsFp8> merger(arguments, work, place);
        merger.finish(accum, softmax.rows, attendance, shared_pointer<float>(keys.buffer()), [&] {
          if constexpr (kTiling.tma) fence_proxy_async();
          keys.pop();
          if (kScratchHasValues) values.pop();
        });
      }
    }
  }

  static __forceinline__ void multiply_keys(float (&scores)[kKeys / 2], uint32_t queries,
                                            int first_row, uint32_t keys) {
    const int lane = lane_index();
#pragma unroll
    for (int load = 0; load < divide_up(kTiling.head_dim, kLoadWidth); ++load) {
      constexpr int kSteps = kLoadWidth / 16;
      const int steps = min(kSteps, kTiling.head_dim / 16 - load * kSteps);
      uint32_t a[kSteps][4];
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        load_query(a[step], queries, first_row, load * kSteps + step);
      }
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        uint32_t b[4];
        load_matrices(b, keys + key_offset(16 * block, 0) +
                             key_offset(lane / 16 * 8 + lane % 8, 2 * load + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 2 * steps; ++i) {
          const uint32_t* words = b + i % 2 * 2;
          const uint32_t wide[] = {widen_e4m3_pair<Element>(words[i / 2], false),
                                   widen_e4m3_pair<Element>(words[i / 2], true)};
          warp_mma<Element>(scores + 8 * block + i % 2 * 4, a[i / 2], kIsFp8 ? wide : words);
        }
      }
    }
  }

  /// A lane gets four consecutive values of an e4m3 key, so it takes the same four of a query.
  static void load_query(uint32_t (&a)[4], uint32_t queries, int first_row, int step) {
    const int lane = lane_index();
    if constexpr (!kIsFp8) {
      load_matrices(a, queries + Shared::query_offset(first_row + lane % 16, 2 * step + lane / 16));
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 words = *shared_pointer<uint2>(
            queries + lane % 2 * 8 +
            Shared::query_offset(first_row + lane / 4 + 8 * half, 2 * step + lane / 2 % 2));
        a[half] = words.x;
        a[2 + half] = words.y;
      }
    }
  }

  /// `live` counts from the warp's first key. E4M3 widens fastest to f16, so is multiplied as that.
  static __forceinline__ void multiply_values(float (&accum)[kColumns / 2],
                                              const uint32_t (&weights)[kKeys / 4], uint32_t values,
                                              int along_columns, KeyRange live) {
    constexpr int kLoads = divide_up(kColumns, kLoadWidth);
    const int lane = lane_index();
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block) {
      const uint32_t masks[] = {live_mask(live, 16 * block), live_mask(live, 16 * block + 8)};
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        uint32_t b[4];
        load_transposed_matrices(
            b, values + value_offset(16 * block, 0) +
                   value_offset(lane % 16, 2 * (along_columns * kLoads + load) + lane / 16));
#pragma unroll
        for (int i = 0; kTiling.tma && i < 4; ++i) b[i] &= masks[i % 2];
#pragma unroll
        for (int i = 0; i < min(kLoadWidth, kColumns - load * kLoadWidth) / 8; ++i) {
          float* columns = accum + load * kLoadWidth / 2 + 4 * i;
          if constexpr (kIsFp8) {
            // A word has two columns of two keys. Even columns make one MMA, odd ones the next.
            const uint32_t* words = b + i / 2 * 2;
            const uint32_t wide[] = {widen_e4m3_pair<F16>(__byte_perm(words[0], 0, 0x3120), i % 2),
                                     widen_e4m3_pair<F16>(__byte_perm(words[1], 0, 0x3120), i % 2)};
            warp_mma<F16>(columns, weights + 4 * block, wide);
          } else {
            warp_mma<Element>(columns, weights + 4 * block, b + 2 * i);
          }
        }
      }
    }
  }

  /// Puts the even and the odd columns of each 16 back in order.
  static __forceinline__ void interleave(float (&accum)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      float* row = accum + i / 2 * 8 + i % 2 * 2;
      const float even = row[1];
      row[1] = row[4];
      row[4] = even;
    }
  }
};

}  // namespace sluice::device::attention
