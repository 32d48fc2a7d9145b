#pragma once

// One warp's attention for up to 8 heads of one token, in the fewest instructions. Both GEMMs are
// transposed, so that no MMA has empty rows: lane 4g + t has heads 2t and 2t + 1, with keys g and
// g + 8 of a tile, and with columns g and g + 8 of each 16.

#include "attention/kernels/masks.cuh"
#include "attention/kernels/softmax.cuh"
#include "ops/attention/kernels/arguments.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element>
struct PackLoop {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kSteps = kTiling.head_dim / 16;

  float accum[kSteps][4] = {};
  /// Until the end, each lane adds only its own keys.
  RowStatistics heads[2] = {{kNoReference, 0}, {kNoReference, 0}};

  static uint32_t tile_offset(uint32_t key, uint32_t column) {
    return Shared::template tile_offset<0>(key, column);
  }

  /// `live` counts from the tile's first key. Other keys may hold anything.
  __forceinline__ void add_tile(const Arguments& arguments, uint32_t queries, uint32_t keys,
                                uint32_t values, KeyRange live) {
    float scores[4];
    multiply_keys(scores, queries, keys);
    uint32_t weights[2];
    weigh(arguments, scores, live, weights);
    const int lane = lane_index();
    const uint32_t masks[] = {live_mask(live, 0), live_mask(live, 8)};
    const uint32_t own = values + tile_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    unroll<kSteps>([&](auto step) {
      uint32_t a[4];
      load_transposed_matrices(a, moved(own, 2 * step, Shared::kChunkPitch));
      unroll<4>([&](auto i) { a[i] &= masks[i / 2]; });
      warp_mma<Element>(accum[step], a, weights);
    });
  }

  /// Of the first kHeads. Rows of `partials` are kPitch floats apart.
  template <int kHeads, int kPitch>
  __forceinline__ void leave(float* partials, RowStatistics* statistics) const {
    const int lane = lane_index();
    float sums[2] = {heads[0].sum, heads[1].sum};
    across_keys([&](int bit) {
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    });
    const int head = lane % 4 * 2;
    if (head >= kHeads) return;
    unroll<4 * kSteps>([&](auto i) {
      partials[(head + i % 2) * kPitch + i / 2 * 8 + lane / 4] = accum[i / 4][i % 4];
    });
    if (lane < 4) unroll<2>([&](auto i) { statistics[head + i] = {heads[i].reference, sums[i]}; });
  }

 private:
  /// A swizzled address so many columns on. Offsets of their own would each take a register.
  static uint32_t moved(uint32_t address, int columns, int chunk_pitch) {
    return (address ^ columns % 8 * 16) + columns / 8 * chunk_pitch;
  }

  template <class Step>
  static __forceinline__ void across_keys(const Step& step) {
    step(4), step(8), step(16);
  }

  /// In two chains, which halves the latency.
  static __forceinline__ void multiply_keys(float (&scores)[4], uint32_t queries, uint32_t keys) {
    const int lane = lane_index();
    const uint32_t own_query = queries + Shared::query_offset(lane % 8, lane / 8);
    const uint32_t own_key = keys + tile_offset(lane % 16, lane / 16);
    float chains[2][4] = {};
    unroll<kSteps / 2>([&](auto pair) {
      uint32_t a[2][4];
      uint32_t b[4];
      load_matrices(b, moved(own_query, 4 * pair, Shared::kQueryChunkPitch));
      unroll<2>([&](auto i) {
        load_matrices(a[i], moved(own_key, 4 * pair + 2 * i, Shared::kChunkPitch));
      });
      unroll<2>([&](auto i) { warp_mma<Element>(chains[i], a[i], b + 2 * i); });
    });
    unroll<4>([&](auto i) { scores[i] = chains[0][i] + chains[1][i]; });
  }

  /// Leaves the weights as the second GEMM's B operand.
  __forceinline__ void weigh(const Arguments& arguments, float (&scores)[4], KeyRange live,
                             uint32_t (&weights)[2]) {
    unroll<4>([&](auto i) {
      const int key = lane_index() / 4 + i / 2 * 8;
      if constexpr (kTiling.soft_cap) scores[i] = capped(scores[i], arguments.cap_factor);
      scores[i] = key >= live.begin && key < live.end ? scores[i] : minus_infinity();
    });
    float tops[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    across_keys([&](int bit) {
      for (float& top : tops) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    });
    unroll<2>([&](auto head) {
      const float reference = fmaxf(heads[head].reference, tops[head] * arguments.logit_factor);
      const float correction = fast_exp2(heads[head].reference - reference);
      for (int i = head; i < 4; i += 2)
        scores[i] = fast_exp2(fmaf(scores[i], arguments.logit_factor, -reference));
      heads[head] = {reference, fmaf(heads[head].sum, correction, scores[head] + scores[head + 2])};
      unroll<2 * kSteps>([&](auto i) { accum[i / 2][i % 2 * 2 + head] *= correction; });
    });
    unroll<2>([&](auto half) {
      weights[half] = transpose_matrix(Element::pair(scores[2 * half], scores[2 * half + 1]));
    });
  }
};

}  // namespace sluice::device::attention
