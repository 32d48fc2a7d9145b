#pragma once

// MLA's consumers with wgmma. The accumulators of 64 rows by 512 columns fill two warpgroups, so
// each has half of the columns. The first also computes the scores, and hands their weights over.
//
//   queries <=> warpgroup 0: Q K^T, softmax, P V[left] <=hand-off=> warpgroup 1: P V[right]
//                        ^=========== latent tiles, read once ===========^

#include "attention/kernels/merge_latent.cuh"
#include "attention/kernels/segments.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct LatentLoop {
  using Shared = SharedMemory<kTiling>;
  using TileSoftmax = Softmax<kTiling, kTiling.keys>;
  using Merger = LatentMerger<kTiling, Element>;
  static constexpr int kColumns = kTiling.value_dim / 2;
  static constexpr int kWords = kTiling.keys / 4;
  static constexpr int kGroupPitch = Shared::template kGroupPitch<0>;
  /// It has no scores, so it leaves some of its share to the first warpgroup.
  static constexpr int kFollowerRegisters = 176;

  /// Each thread's weights go to the thread in the same place of the other warpgroup.
  struct Handoff {
    uint4 weights[kWords / 4][128];
    RowStatistics rows[kTiling.rows()];  ///< Sums come only with a work's last tile.
  };
  static_assert(sizeof(Handoff) == kTiling.handoff_bytes());

  const Arguments& arguments;
  int warp;  ///< In its warpgroup.
  typename Shared::Keys keys = Shared::Keys::start();
  typename Shared::Handoff handoff = Shared::Handoff::start();
  Attendance attendance{&arguments.tile_counter->blocks_started};
  uint32_t weights[kWords];
  float accum[kColumns / 2];
  SegmentMerger<kTiling, Element, false> segments;

  static __forceinline__ void run(const Arguments& arguments, int warp) {
    LatentLoop loop{arguments, warp % 4};
    if (warp >= 4) {
      grow_registers<kFollowerRegisters>();
      return loop.for_each_work([&](const Work& work, int tiles)
                                    SLUICE_INLINE { loop.follow(work, tiles); });
    }
    grow_registers<2 * kTiling.consumer_registers() - kFollowerRegisters>();
    loop.attendance.sign_in();
    auto queries = Shared::Queries::start();
    loop.for_each_work([&](const Work& work, int tiles)
                           SLUICE_INLINE { loop.lead(work, tiles, queries); });
  }

  template <class Body>
  __forceinline__ void for_each_work(const Body& body) {
#pragma unroll 1
    for (auto works = Shared::Works::start();; works.pop()) {
      const Work& work = Shared::next_work(works);
      const int tiles = __shfl_sync(kAllLanes, work.tiles, 0);
      if (tiles == 0) return;
#pragma unroll
      for (float& value : accum) value = 0;
      body(work, tiles);
      if (!kTiling.invariant && __shfl_sync(kAllLanes, work.splits, 0) > 1)
        Merger(arguments, work).merge(attendance);
      __syncwarp();
    }
  }

  __forceinline__ void lead(const Work& work, int tiles, typename Shared::Queries& queries) {
    Mask mask = Mask::of(arguments, work);
    TileSoftmax softmax;
    int first_key = work.first_key;
    queries.wait_until_full();
    attendance.ask();
#pragma unroll 1
    for (; tiles > 0; --tiles, first_key += kTiling.keys) {
      float scores[kTiling.keys / 2];
      mask.template look_ahead<kTiling.keys>(arguments, work, first_key);
      wait_for_tile();
      multiply_keys(scores, queries.buffer());
      if (tiles == 1) queries.pop();
      softmax.weigh(arguments, work, mask, warp * kWarpRows, first_key, scores).apply(accum);
      TileSoftmax::template round<Element>(scores, weights);
      send(softmax.rows, tiles == 1);
      multiply_values(0);
    }
    finish(work, softmax.rows, 0);
  }

  __forceinline__ void follow(const Work& work, int tiles) {
    RowStatistics rows[2] = {{kNoReference, 0}, {kNoReference, 0}};
#pragma unroll 1
    for (; tiles > 0; --tiles) {
      wait_for_tile();
      receive(rows).apply(accum);
      multiply_values(1);
    }
    if (lane_index() % 4 != 0) rows[0].sum = rows[1].sum = 0;
    finish(work, rows, 1);
  }

  __forceinline__ void finish(const Work& work, const RowStatistics (&rows)[2], int side) {
    if constexpr (kTiling.invariant) {
      segments.finish(arguments, work, Place<kTiling>(2 * warp + side), accum, rows);
    } else {
      Merger(arguments, work).finish(accum, rows, warp, side);
    }
  }

  void wait_for_tile() const {
    keys.wait_until_full();
    if constexpr (!kTiling.tma) fence_proxy_async();
  }

  __forceinline__ void multiply_keys(float (&scores)[kTiling.keys / 2], uint32_t queries) const {
    // Without the shuffle the compiler would keep every step's descriptor across tiles, and spill.
    const uint64_t a = swizzled_descriptor(__shfl_sync(kAllLanes, queries, 0));
    const uint64_t b = swizzled_descriptor(keys.buffer(), kGroupPitch);
    warpgroup_fence();
    unroll<kTiling.head_dim / 16>([&](auto step) SLUICE_INLINE {
      wgmma_ss<kTiling.keys>(scores, a + (step / 4 * Shared::kQueryChunkPitch + step % 4 * 32) / 16,
                             b + (step / 4 * Shared::kChunkPitch + step % 4 * 32) / 16, step > 0);
    });
    warpgroup_commit();
    warpgroup_wait<0>();
    pin(scores);
  }

  __forceinline__ void multiply_values(int half) {
    const uint64_t b =
        swizzled_descriptor(keys.buffer() + half * (kColumns / 64) * Shared::kChunkPitch,
                            kGroupPitch, Shared::kChunkPitch);
    pin(accum);
    pin(weights);
    warpgroup_fence();
    unroll<kTiling.keys / 16>([&](auto step) SLUICE_INLINE {
      constexpr int kWidth = kTiling.wgmma_columns();
#pragma unroll
      for (int first = 0; first < kColumns; first += kWidth) {
        wgmma_rs<kWidth, true>(
            accum + first / 2, weights + 4 * step,
            b + (step * 2 * kGroupPitch + first / 64 * Shared::kChunkPitch) / 16);
      }
    });
    warpgroup_commit();
    warpgroup_wait<0>();
    pin(accum);
    keys.pop();
  }

  [[nodiscard]] int row_of(int half) const {
    return warp * kWarpRows + lane_index() / 4 + 8 * half;
  }

  __forceinline__ void send(const RowStatistics (&rows)[2], bool is_last) {
    Handoff& box = *shared_pointer<Handoff>(handoff.buffer());
    handoff.wait_until_empty();
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      box.weights[i / 4][threadIdx.x] = {weights[i], weights[i + 1], weights[i + 2],
                                         weights[i + 3]};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = is_last ? sum_over_lanes<4>(rows[half].sum) : 0;
      if (lane_index() % 4 == 0) box.rows[row_of(half)] = {rows[half].reference, sum};
    }
    handoff.push();
  }

  __forceinline__ auto receive(RowStatistics (&rows)[2]) {
    const Handoff& box = *shared_pointer<Handoff>(handoff.buffer());
    handoff.wait_until_full();
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const auto [x, y, z, w] = box.weights[i / 4][threadIdx.x - 128];
      weights[i] = x, weights[i + 1] = y, weights[i + 2] = z, weights[i + 3] = w;
    }
    typename TileSoftmax::Correction correction;
    bool has_moved = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowStatistics now = box.rows[row_of(half)];
      has_moved |= now.reference != rows[half].reference;
      correction.factors[half] = fast_exp2(rows[half].reference - now.reference);
      rows[half] = now;
    }
    correction.needed = __any_sync(kAllLanes, has_moved);
    handoff.pop();
    return correction;
  }
};

}  // namespace sluice::device::attention
