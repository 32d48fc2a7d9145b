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
class TokenRoute {
 public:
  /// Of the routed slots, it may fill only the first few.
  __forceinline__ TokenRoute(const RoutingArguments& arguments, int token, int slots = kRule.top_k)
      : arguments_(arguments),
        token_(token),
        row_(static_cast<const typename Logit::Storage*>(arguments.logits) +
             token * arguments.logit_stride) {
    uint32_t keys[kHeld];
    rank_experts(keys);
    if constexpr (kRule.top_groups < kRule.groups) keep_best_groups<kRule>(keys);
#pragma unroll 1
    for (int choice = 0; choice < slots; ++choice) {
      const int index = take_largest(keys).index;
      if (lane_index() == choice) chosen_ = index;
    }
  }

  /// The expert of the slot with this lane's number.
  [[nodiscard]] int chosen() const { return chosen_; }

  /// Its weight, once all slots are filled. By the whole warp.
  [[nodiscard]] __forceinline__ float weight() {
    if (arguments_.selection_bias == nullptr) add_softmax();
    const bool is_routed = lane_index() < kRule.top_k;
    const float logit = Logit::to_float(row_[min(chosen_, kRule.experts - !kRule.gates_shared)]);
    const float routed = weight_of(logit, is_routed) * arguments_.scale;
    return is_routed ? routed : kRule.gates_shared ? 1 / (1 + expf(-logit)) : 1;
  }

  void store(float weight) const {
    constexpr int kSlots = kRule.top_k + kRule.shared_experts;
    if (lane_index() >= kSlots) return;
    arguments_.ids[token_ * kSlots + lane_index()] = chosen_;
    arguments_.weights[token_ * kSlots + lane_index()] = weight;
  }

 private:
  static constexpr int kHeld = divide_up(kRule.experts, kWarpSize);
  static constexpr Scoring kScoring = kRule.scoring;

  [[nodiscard]] float score(float logit) const {
    if (kScoring == Scoring::Sigmoid) return 1 / (1 + expf(-logit));
    return kScoring == Scoring::SoftmaxThenTopK ? expf(logit - top_) / total_ : logit;
  }

  static bool exists(int held) { return held * kWarpSize + lane_index() < kRule.experts; }

  __forceinline__ void add_softmax() {
    if constexpr (kScoring == Scoring::SoftmaxThenTopK) {
      uint32_t keys[kHeld];
      unroll<kHeld>([&](auto i) { keys[i] = exists(i) ? key_of(logits_[i]) : 0; });
      top_ = value_of(largest_key(keys));
      unroll<kHeld>([&](auto i) { total_ += exists(i) ? expf(logits_[i] - top_) : 0; });
      total_ = sum_over_lanes<kWarpSize>(total_);
    }
  }

  __forceinline__ void rank_experts(uint32_t (&keys)[kHeld]) {
    const auto expert = [&](int i) { return min(i * kWarpSize + lane_index(), kRule.experts - 1); };
    const bool has_bias = arguments_.selection_bias != nullptr;
    uint32_t biases[kHeld] = {};
    unroll<kHeld>([&](auto i) {
      logits_[i] = Logit::to_float(row_[expert(i)]);
      if (has_bias)
        biases[i] = load_float_bits(arguments_.selection_bias, arguments_.bias_type, expert(i));
    });
    unroll<kHeld>([&](auto i) { keys[i] = exists(i) ? key_of(logits_[i]) : 0; });

    if (has_bias) add_softmax();
    // Otherwise the logits order as their scores do, and are not rounded.
    if (has_bias || (kScoring == Scoring::Sigmoid && kRule.top_groups < kRule.groups)) {
      unroll<kHeld>([&](auto i) SLUICE_INLINE {
        const float biased = score(logits_[i]) + float_from_bits(biases[i], arguments_.bias_type);
        keys[i] = exists(i) ? key_of(biased) : 0;
      });
    }
  }

  [[nodiscard]] __forceinline__ float weight_of(float logit, bool is_routed) const {
    if constexpr (kScoring != Scoring::TopKThenSoftmax && !kRule.renormalize) return score(logit);
    // Relative to the largest that was chosen, so that scores too small for fp32 keep their ratios.
    const float most = value_of(__reduce_max_sync(kAllLanes, is_routed ? key_of(logit) : 0));
    const float finite = fmaxf(most, -0x1.FFFFFEp127f);
    float weight = expf(logit - most);
    if (kScoring == Scoring::SoftmaxThenTopK)
      weight = isnan(total_) ? total_ : expf(logit - finite);
    if (kScoring == Scoring::Sigmoid)
      weight = expf(fminf(logit, 0) - fminf(finite, 0)) / (1 + expf(-fabsf(logit)));
    const float sum = sum_over_lanes<kWarpSize>(is_routed ? weight : 0);
    return sum == 0 ? 0 : weight / sum;
  }

  const RoutingArguments& arguments_;
  const int token_;
  const typename Logit::Storage* const row_;
  float logits_[kHeld];
  float top_ = 0;  ///< Both are of a softmax over all experts.
  float total_ = 0;
  int chosen_ = kRule.experts + lane_index() - kRule.top_k;  ///< Shared experts follow the others.
};

template <RoutingRule kRule, class Logit>
void route(const RoutingArguments& arguments) {
  const int token = blockIdx.x * kRoutingWarps + warp_index();
  pdl_launch_and_wait();
  if (token >= arguments.tokens) return;
  TokenRoute<kRule, Logit> route(arguments, token);
  route.store(route.weight());
}

}  // namespace sluice::device
