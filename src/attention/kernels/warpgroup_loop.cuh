#pragma once

// The consumers' loop with wgmma. A warpgroup starts a tile's scores together with the tile
// before's values, and does the softmax while those run. Warpgroups play ping-pong, so that one's
// wgmmas fill the other's softmax. The overlap carries on from one work into the next.

#include "attention/kernels/half_queries.cuh"
#include "attention/kernels/merge_prefill.cuh"
#include "attention/kernels/segments.cuh"
#include "device/unroll.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct WarpgroupLoop {
  using Shared = SharedMemory<kTiling>;
  using TileSoftmax = Softmax<kTiling, kTiling.keys>;
  using Value = Choose<kTiling.widens(), F16, Element>;
  static constexpr int kWarpgroups = kTiling.warps_rows / 4;
  static constexpr int kChunkPitch = Shared::kChunkPitch + kTiling.chunk_overlap();

  const Arguments& arguments;
  int warp;
  typename Shared::Works works = Shared::Works::start();
  typename Shared::Queries queries = Shared::Queries::start();
  typename Shared::Keys keys = Shared::Keys::start();
  typename Shared::Values values = Shared::Values::start();
  const Work* work;
  Mask mask;
  int first_key;
  int tiles_left;  ///< Whose scores are not started.
  bool has_accum;
  TileSoftmax softmax;
  float scores[kTiling.keys / 2];
  uint32_t weights[kTiling.keys / 4];
  float accum[kTiling.value_dim / 2];

  __forceinline__ void run() {
    if (!take_work(works)) return;
    if (warp / 4 == kWarpgroups - 1) pass_turn();
    start_first_scores();
    SegmentMerger<kTiling, Element, false> segments;
    while (true) {
#pragma unroll 1
      while (tiles_left > 0) {
        start_scores();
        start_values();
        pass_turn();
        const auto correction = weigh<1>();
        end_values();
        correction.apply(accum);
        TileSoftmax::template round<Value>(scores, weights);
      }

      const Work& ended = *work;
      const RowStatistics rows[] = {softmax.rows[0], softmax.rows[1]};
      auto later = works;
      later.advance();
      // With one buffer, the next queries have only just been asked for.
      const bool overlaps = kTiling.query_stages > 1 && take_work(later);
      if (overlaps) {
        take_queries();
        start_scores();
        start_values();
        pass_turn();
        weigh<1>();
        end_values();
        TileSoftmax::template round<Value>(scores, weights);
      } else {
        start_values();
        end_values();
      }
      const Place<kTiling> place(warp);
      if constexpr (kTiling.invariant) {
        segments.finish(arguments, ended, place, accum, rows);
      } else {
        PrefillMerger<kTiling, Element, false>(arguments, ended, place).finish(accum, rows);
      }
      works.pop();
      has_accum = false;
      if (overlaps) continue;
      if (kTiling.query_stages > 1 || !take_work(works)) return;
      start_first_scores();
    }
  }

  __forceinline__ bool take_work(const typename Shared::Works& pipeline) {
    work = &Shared::next_work(pipeline);
    tiles_left = __shfl_sync(kAllLanes, work->tiles, 0);
    first_key = work->first_key;
    mask = Mask::of(arguments, *work);
    return tiles_left > 0;
  }

  __forceinline__ void take_queries() {
    queries.wait_until_full();
    softmax = {};
    if constexpr (kTiling.has_f16_keys() && Element::kIsBF16)
      softmax.query_units = make_queries_f16<kTiling>(queries.buffer(), warp * kWarpRows);
  }

  __forceinline__ void start_first_scores() {
    take_queries();
    start_scores();
    pass_turn();
    weigh<0>();
    TileSoftmax::template round<Value>(scores, weights);
    has_accum = false;
  }

  __forceinline__ void start_scores() {
    uint32_t rows = queries.buffer() + warp / 4 * 64 * kChunkBytes;
    // Or the compiler would keep every step's descriptor across tiles, and spill.
    if constexpr (kTiling.head_dim > (kTiling.has_f16_keys() ? 128 : 256))
      rows = __shfl_sync(kAllLanes, rows, 0);
    const uint64_t a = swizzled_descriptor(rows);
    const uint64_t b = swizzled_descriptor(keys.buffer(), Shared::template kGroupPitch<0>);
    keys.wait_until_full();
    if constexpr (!kTiling.tma) fence_proxy_async();
    named_barrier_sync<256>(NamedBarrier::PingPong, warp / 4);
    warpgroup_fence();
    unroll<kTiling.head_dim / 16>([&](auto step) SLUICE_INLINE {
      wgmma_ss<kTiling.keys>(scores, a + (step / 4 * Shared::kQueryChunkPitch + step % 4 * 32) / 16,
                             b + (step / 4 * kChunkPitch + step % 4 * 32) / 16, step > 0);
    });
    warpgroup_commit();
  }

  /// Values are transposed: their rows are along K.
  __forceinline__ void start_values() {
    constexpr int kGroupPitch = Shared::template kGroupPitch<1>;
    const uint64_t b = swizzled_descriptor(values.buffer(), kGroupPitch, kChunkPitch);
    values.wait_until_full();
    if constexpr (!kTiling.tma) fence_proxy_async();
    warpgroup_fence();
    constexpr int kColumns = kTiling.wgmma_columns(), kParts = kTiling.value_dim / kColumns;
    unroll<kTiling.keys / 16 * kParts>([&](auto i) SLUICE_INLINE {
      const int step = i / kParts, part = i % kParts;
      wgmma_rs<kColumns, true>(
          accum + part * kColumns / 2, weights + 4 * step,
          b + (step * 2 * kGroupPitch + part * kColumns / 64 * kChunkPitch) / 16,
          step > 0 || has_accum);
    });
    warpgroup_commit();
    has_accum = true;
  }

  void pass_turn() const {
    named_barrier_arrive<256>(NamedBarrier::PingPong, (warp / 4 + 1) % kWarpgroups);
  }

  template <int kStillRunning>
  __forceinline__ auto weigh() {
    warpgroup_wait<kStillRunning>();
    pin(scores);
    keys.pop();
    if (--tiles_left == 0) queries.pop();
    const auto correction =
        softmax.weigh(arguments, *work, mask, warp * kWarpRows, first_key, scores);
    first_key += kTiling.keys;
    pin(scores);
    // This passes at once. Its loop keeps ptxas from moving the next wait above the exponentials.
    if constexpr (kStillRunning > 0) values.wait_until_full();
    return correction;
  }

  __forceinline__ void end_values() {
    warpgroup_wait<0>();
    pin(accum);
    values.pop();
  }
};

}  // namespace sluice::device::attention
