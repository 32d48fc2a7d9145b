#pragma once

// A warp routes a token. Lane l holds experts l, l + 32 and so on, and ends with choice l.

#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "ops/routing/kernels/arguments.cuh"

namespace sluice::device {

/// Keys order as their numbers do, with NaN below all. 0 stands for an expert that is out.
inline uint32_t key_of(float value) {
  const uint32_t key = ordered(value);
  return isnan(value) ? 1 : key;
}

inline float value_of(uint32_t key) {
  return __uint_as_float(key ^ (static_cast<int>(~key) >> 31 | 0x80000000));
}

template <int kHeld>
uint32_t largest_key(const uint32_t (&keys)[kHeld]) {
  uint32_t largest = 0;
  unroll<kHeld>([&](auto i) { largest = max(largest, keys[i]); });
  return __reduce_max_sync(kAllLanes, largest);
}

struct Taken {
  uint32_t key;
  int index;
};

/// Takes the first of the largest out of the keys.
template <int kHeld>
Taken take_largest(uint32_t (&keys)[kHeld]) {
  const uint32_t largest = largest_key(keys);
  int first = kHeld * kWarpSize;
  unroll<kHeld>([&](auto i) {
    if (keys[i] == largest) first = min(first, i * kWarpSize + lane_index());
  });
  first = __reduce_min_sync(kAllLanes, first);
  unroll<kHeld>([&](auto i) {
    if (i * kWarpSize + lane_index() == first) keys[i] = 0;
  });
  return {largest, first};
}

/// Leaves only the experts of the best groups in.
template <RoutingRule kRule, int kHeld>
void keep_best_groups(uint32_t (&keys)[kHeld]) {
  constexpr int kSize = kRule.experts / kRule.groups;
  uint32_t group_key[1] = {};
  unroll<kRule.groups>([&](auto group) SLUICE_INLINE {
    constexpr int kFirst = group * kSize;
    constexpr int kSpan = (kFirst + kSize - 1) / kWarpSize - kFirst / kWarpSize + 1;
    uint32_t members[kSpan];
    unroll<kSpan>([&](auto i) {
      const int held = kFirst / kWarpSize + i;
      members[i] = (held * kWarpSize + lane_index()) / kSize == group ? keys[held] : 0;
    });
    uint32_t key = take_largest(members).key;
    if constexpr (kRule.scoring == Scoring::Sigmoid && kSize > 1) {
      key = key_of(value_of(key) + value_of(largest_key(members)));
    }
    if (lane_index() == group) group_key[0] = key;
  });
  uint32_t kept = 0;
#pragma unroll
  for (int i = 0; i < kRule.top_groups; ++i) kept |= 1u << take_largest(group_key).index;
  unroll<kHeld>([&](auto i) {
    if ((kept >> min((i * kWarpSize + lane_index()) / kSize, 31) & 1) == 0) keys[i] = 0;
  });
}

template <RoutingRule kRule, class Logit>
void route(const RoutingArguments& arguments) {
  constexpr int kHeld = divide_up(kRule.experts, kWarpSize);
  constexpr Scoring kScoring = kRule.scoring;
  const int lane = lane_index();
  const int token = blockIdx.x * kRoutingWarps + warp_index();
  pdl_launch_and_wait();
  if (token >= arguments.tokens) return;
  const auto* row = static_cast<const typename Logit::Storage*>(arguments.logits) +
                    token * arguments.logit_stride;
  const auto exists = [&](int i) { return i * kWarpSize + lane < kRule.experts; };
  const auto expert = [&](int i) { return min(i * kWarpSize + lane, kRule.experts - 1); };
  const bool has_bias = arguments.selection_bias != nullptr;

  float logits[kHeld];
  uint32_t biases[kHeld] = {};
  uint32_t keys[kHeld];
  unroll<kHeld>([&](auto i) {
    logits[i] = Logit::to_float(row[expert(i)]);
    if (has_bias)
      biases[i] = load_float_bits(arguments.selection_bias, arguments.bias_type, expert(i));
  });
  unroll<kHeld>([&](auto i) { keys[i] = exists(i) ? key_of(logits[i]) : 0; });

  float top = 0;
  float total = 0;
  if constexpr (kScoring == Scoring::SoftmaxThenTopK) {
    top = value_of(largest_key(keys));
    unroll<kHeld>([&](auto i) { total += exists(i) ? expf(logits[i] - top) : 0; });
    total = sum_over_lanes<kWarpSize>(total);
  }
  const auto score = [&](float logit) {
    if (kScoring == Scoring::Sigmoid) return 1 / (1 + expf(-logit));
    return kScoring == Scoring::SoftmaxThenTopK ? expf(logit - top) / total : logit;
  };
  // Otherwise the logits order as their scores do, and are not rounded.
  if (has_bias || (kScoring == Scoring::Sigmoid && kRule.top_groups < kRule.groups)) {
    unroll<kHeld>([&](auto i) SLUICE_INLINE {
      const float biased = score(logits[i]) + float_from_bits(biases[i], arguments.bias_type);
      keys[i] = exists(i) ? key_of(biased) : 0;
    });
  }
  if constexpr (kRule.top_groups < kRule.groups) keep_best_groups<kRule>(keys);

  int chosen = 0;
#pragma unroll 8
  for (int choice = 0; choice < kRule.top_k; ++choice) {
    const int index = take_largest(keys).index;
    if (lane == choice) chosen = index;
  }
  const bool has_choice = lane < kRule.top_k;
  const float logit = Logit::to_float(row[chosen]);
  float weight = score(logit);
  if constexpr (kScoring == Scoring::TopKThenSoftmax || kRule.renormalize) {
    // Relative to the largest that was chosen, so that scores too small for fp32 keep their ratios.
    const float most = value_of(__reduce_max_sync(kAllLanes, has_choice ? key_of(logit) : 0));
    const float finite = fmaxf(most, -0x1.FFFFFEp127f);
    if (kScoring == Scoring::TopKThenSoftmax) weight = expf(logit - most);
    if (kScoring == Scoring::SoftmaxThenTopK) weight = isnan(total) ? total : expf(logit - finite);
    if (kScoring == Scoring::Sigmoid) {
      weight = expf(fminf(logit, 0) - fminf(finite, 0)) / (1 + expf(-fabsf(logit)));
    }
    const float sum = sum_over_lanes<kWarpSize>(has_choice ? weight : 0);
    weight = sum == 0 ? 0 : weight / sum;
  }
  if (!has_choice) return;
  arguments.ids[token * kRule.top_k + lane] = chosen;
  arguments.weights[token * kRule.top_k + lane] = weight * arguments.scale;
}

}  // namespace sluice::device
