#pragma once

// The online softmax of a warp's 16 rows, on scores as the tensor cores leave them: lane 4g + t has
// rows g and g + 8, and keys 2t and 2t + 1 of each 8.

#include "attention/kernels/shared_storage.cuh"
#include "device/mma.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"

namespace sluice::device::attention {

/// The reference of a row that has seen no key. It is finite, so that differences are not NaN.
constexpr float kNoReference = -3e38f;
/// A reference moves only once a weight would pass 2^8, so accumulators are seldom rescaled.
constexpr float kHeadroom = 8;

/// The soft cap's tanh, by an exponential and a reciprocal.
inline float capped(float score, float factor) {
  return 1 - __fdividef(2, fast_exp2(score * factor) + 1);
}

/// With one special function for those two. The PTX manual promises a part in 2^11, but Hopper is
/// within a part in 2^16 on every float, as a test checks.
inline float quickly_capped(float score, float factor) {
  float value = score * (factor * 0.346573590f);  // ln(2) / 2
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

template <Tiling kTiling, int kKeys>
struct Softmax {
  static constexpr int kScores = kKeys / 2;

  /// Until the end, each lane adds only its own keys.
  RowStatistics rows[2] = {{kNoReference, 0}, {kNoReference, 0}};
  float2 query_units = {1, 1};  ///< What make_queries_f16() took out of each row.

  /// What accumulators of earlier tiles must be multiplied by.
  struct Correction {
    bool needed = false;
    float factors[2] = {1, 1};

    template <int kAccums>
    __forceinline__ void apply(float (&accum)[kAccums]) const {
      if (!needed) return;
#pragma unroll
      for (int i = 0; i < kAccums; ++i) accum[i] *= factors[i / 2 % 2];
    }
  };

  /// Turns scores into weights. `first_row` is the warp's.
  __forceinline__ Correction weigh(const Arguments& arguments, const Work& work, auto mask,
                                   int first_row, int first_key, float (&scores)[kScores]) {
    prepare(arguments, work, mask, first_row, first_key, scores);
    const float factors[] = {arguments.logit_factor * (kTiling.soft_cap ? 1 : unit(0)),
                             arguments.logit_factor * (kTiling.soft_cap ? 1 : unit(1))};
    const Correction correction =
        move_references({factors[0] * largest(scores, 0), factors[1] * largest(scores, 1)});
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      RowStatistics& row = rows[i / 2 % 2];
      scores[i] = fast_exp2(fmaf(scores[i], factors[i / 2 % 2], -row.reference));
      row.sum += scores[i];
    }
    return correction;
  }

  /// The same for weights in e4m3, whose range is short. In every tile a row's largest is 2^8, and
  /// `factors` are what its weights stand for.
  __forceinline__ Correction weigh_to_fp8(const Arguments& arguments, const Work& work, auto mask,
                                          int first_row, int first_key, float (&scores)[kScores],
                                          float (&factors)[2]) {
    prepare(arguments, work, mask, first_row, first_key, scores);
    const float factor = arguments.logit_factor;
    const auto top = [&](int half) { return factor * max_over_lanes<4>(largest(scores, half)); };
    const float tops[] = {fmaxf(top(0), kNoReference), fmaxf(top(1), kNoReference)};
    const Correction correction = move_references(tops);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, 8 - tops[i / 2 % 2]));
      sums[i / 2 % 2] += scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = fast_exp2(tops[half] - 8 - rows[half].reference);
      rows[half].sum = fmaf(sums[half], factors[half], rows[half].sum);
    }
    return correction;
  }

  /// As the A operands of the second GEMM: four words for each 16 keys.
  template <class Element>
  static __forceinline__ void round(const float (&weights)[kScores],
                                    uint32_t (&words)[kScores / 2]) {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i)
      words[i] = Element::pair(weights[2 * i], weights[2 * i + 1]);
  }

 private:
  [[nodiscard]] float unit(int half) const {
    return !kTiling.has_f16_keys() ? 1 : half == 0 ? query_units.x : query_units.y;
  }

  __forceinline__ void prepare(const Arguments& arguments, const Work& work, auto& mask,
                               int first_row, int first_key, float (&scores)[kScores]) {
    if constexpr (kTiling.soft_cap) {
      constexpr auto cap = kTiling.warpgroups && !kTiling.invariant ? quickly_capped : capped;
      unroll<kScores>([&](auto i) SLUICE_INLINE {
        scores[i] = cap(scores[i], arguments.cap_factor * unit(i / 2 % 2));
      });
    }
    mask.apply(arguments, work, first_row, first_key, scores);
  }

  /// `tops` are the lane's largest logits.
  __forceinline__ Correction move_references(const float (&tops)[2]) {
    Correction correction;
    correction.needed = __any_sync(kAllLanes, tops[0] > rows[0].reference + kHeadroom ||
                                                  tops[1] > rows[1].reference + kHeadroom);
    if (correction.needed) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RowStatistics& row = rows[half];
        const float top = max_over_lanes<4>(tops[half]);
        const float reference = top > row.reference + kHeadroom ? top : row.reference;
        correction.factors[half] = fast_exp2(row.reference - reference);
        row = {reference, __fmul_rn(row.sum, correction.factors[half])};
      }
    }
    return correction;
  }

  /// In two chains, which halves the latency.
  static __forceinline__ float largest(const float (&scores)[kScores], int half) {
    float tops[] = {scores[2 * half], scores[2 * half + 1]};
#pragma unroll
    for (int i = 2; i < kScores / 2; ++i) {
      tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
    }
    return fmaxf(tops[0], tops[1]);
  }
};

}  // namespace sluice::device::attention
