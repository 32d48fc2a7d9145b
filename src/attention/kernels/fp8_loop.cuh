#pragma once

// The consumers' loop with both GEMMs on FP8 wgmma. Those add with 14 bits, so each tile's P V is
// summed afresh and then promoted. That also lets each tile's weights have a scale of their own.
// A warpgroup does one thing at a time, while the others fill the tensor cores.

#include "attention/kernels/merge_prefill.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element, class Mask>
struct Fp8Loop {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kScores = kTiling.keys / 2;
  static constexpr int kColumns = kTiling.wgmma_columns();
  static constexpr int kParts = kTiling.value_dim / kColumns;
  static constexpr int kWarpgroups = kTiling.warps_rows / 4;
  /// Two fall into step by themselves, and turns would only hold them up.
  static constexpr bool kTakesTurns = kWarpgroups > 2;
  static_assert(kTiling.keys == kChunkBytes, "a row of transposed values is one chunk");

  const Arguments& arguments;
  int warp;
  typename Shared::Queries queries = Shared::Queries::start();
  typename Shared::Keys keys = Shared::Keys::start();

  __forceinline__ void run() {
    if (kTakesTurns && warp / 4 == kWarpgroups - 1) pass_turn();
#pragma unroll 1
    for (auto works = Shared::Works::start();; works.pop()) {
      const Work& work = Shared::next_work(works);
      int tiles_left = __shfl_sync(kAllLanes, work.tiles, 0);
      if (tiles_left == 0) return;
      const Mask mask = Mask::of(arguments, work);
      Softmax<kTiling, kTiling.keys> softmax;
      float accum[kTiling.value_dim / 2] = {};
      queries.wait_until_full();
#pragma unroll 1
      for (int first_key = work.first_key; tiles_left > 0; first_key += kTiling.keys) {
        const typename Shared::Values values{keys.base, keys.index};
        float scores[kScores];
        multiply_keys(scores);
        if (--tiles_left == 0) queries.pop();
        float factors[2];
        const auto correction = softmax.weigh_to_fp8(arguments, work, mask, warp * kWarpRows,
                                                     first_key, scores, factors);
        uint32_t weights[kScores / 4];
        round(scores, weights);
        correction.apply(accum);
        add_values(accum, weights, factors, values);
      }
      PrefillMerger<kTiling, Element, true>(arguments, work, Place<kTiling>(warp))
          .finish(accum, softmax.rows);
    }
  }

 private:
  void pass_turn() const {
    named_barrier_arrive<256>(NamedBarrier::PingPong, (warp / 4 + 1) % kWarpgroups);
  }

  __forceinline__ void multiply_keys(float (&scores)[kScores]) {
    const uint64_t a = swizzled_descriptor(queries.buffer() + warp / 4 * 64 * kChunkBytes);
    const uint64_t b = swizzled_descriptor(keys.buffer(), Shared::template kGroupPitch<0>);
    keys.wait_until_full();
    if (kTakesTurns) named_barrier_sync<256>(NamedBarrier::PingPong, warp / 4);
    warpgroup_fence();
    unroll<kTiling.head_dim / 32>([&](auto step) SLUICE_INLINE {
      wgmma_ss<kTiling.keys>(scores, a + (step / 4 * Shared::kQueryChunkPitch + step % 4 * 32) / 16,
                             b + (step / 4 * Shared::kChunkPitch + step % 4 * 32) / 16, step > 0);
    });
    warpgroup_commit();
    if (kTakesTurns) pass_turn();
    warpgroup_wait<0>();
    pin(scores);
    keys.pop();
  }

  /// Four words for each 32 keys, in the order that the Rewriter gives the values.
  static __forceinline__ void round(const float (&weights)[kScores],
                                    uint32_t (&words)[kScores / 4]) {
    unroll<kScores / 4>([&](auto i) {
      const float* own = weights + i / 2 * 8 + i % 2 * 2;
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
          " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(words[i])
          : "f"(own[0]), "f"(own[1]), "f"(own[4]), "f"(own[5]));
    });
  }

  __forceinline__ void add_values(float (&accum)[kTiling.value_dim / 2],
                                  uint32_t (&weights)[kScores / 4], const float (&factors)[2],
                                  typename Shared::Values values) const {
    const uint64_t b = swizzled_descriptor(values.buffer());
    values.wait_until_full();
    pin(weights);
    unroll<kParts>([&](auto part) SLUICE_INLINE {
      float fresh[kColumns / 2];
      warpgroup_fence();
      unroll<kTiling.keys / 32>([&](auto step) SLUICE_INLINE {
        wgmma_rs<kColumns>(fresh, weights + 4 * step,
                           b + (part * kColumns * kChunkBytes + step * 32) / 16, step > 0);
      });
      warpgroup_commit();
      warpgroup_wait<0>();
      pin(fresh);
      if (part == kParts - 1) values.release();
        // Even channels came first, so exchanging two bits of the index makes a lane's adjacent.
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        float& sum = accum[part * kColumns / 2 + (i & ~5 | i % 2 * 4 | i / 4 % 2)];
        sum = fmaf(fresh[i], factors[i / 2 % 2], sum);
      }
    });
  }
};

}  // namespace sluice::device::attention
