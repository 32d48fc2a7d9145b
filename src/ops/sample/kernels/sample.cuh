#pragma once

// Gumbel-max: the token with the largest log-probability plus noise wins, which takes no sort and
// no running sum. Top-k is a radix select of its least logit. Top-p is rejection sampling: it drops
// a winner that lies outside it, with all that are no larger. At each | the whole cluster waits.
//
//   PDL wait -> maximum | top-k digit | ... | Gumbel-max | top-p mass | -> thread 0 writes
//                                                 ^------rejected-----+

#include "device/activations.cuh"
#include "device/floats.cuh"
#include "ops/sample/kernels/cluster.cuh"
#include "weights/stored/kernels/fragments.cuh"

namespace sluice::device {

constexpr float kLowestFloat = -0x1.FFFFFEp127f;

inline float from_ordered(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key ^ 0x80000000 : ~key);
}

/// It meets no subnormal number that matters.
inline float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// -log2(1 - u), whose -log is Gumbel noise. Winners have a small u, which 1 - u would round away.
inline float exponential_noise(uint32_t bits) {
  const float u = fmaf(static_cast<float>(bits), 0x1p-32f, 0x1p-33f);
  const float series = u * (kLog2E + u * (kLog2E / 2 + u * (kLog2E / 3 + u * (kLog2E / 4))));
  const float direct = fabsf(fast_log2(1 - u));
  return u < 0x1p-4f ? series : direct;
}

/// The largest value that was offered, and the first token that had it.
struct Best {
  float value;
  int token;

  void offer(float offered, int its_token) {
    if (offered > value) *this = {offered, its_token};
  }
};

/// `kKeyBits` of a logit's f32 bits tell it from any other.
template <class Logit, int kKeyBits>
class Sampler {
 public:
  Sampler(const SampleArguments& arguments, Cluster& cluster)
      : logits_(reinterpret_cast<const Storage*>(arguments.logits + blockIdx.y * arguments.pitch)),
        vocabulary_(arguments.vocabulary),
        cluster_(cluster) {}

  int choose(const SampleRule& rule, FaultRecord* status) {
    const Best largest = find_largest();
    if ((largest.value == minus_infinity() || rule.has_nan()) && Cluster::thread() == 0) {
      report(status, Fault::NoDistribution);
    }
    if (rule.is_greedy() || !isfinite(largest.value)) return largest.token;
    largest_ = largest.value;
    sharpness_ = kLog2E / rule.safe_temperature();

    const bool has_top_k = rule.top_k > 0 && rule.top_k < vocabulary_;
    const float least = has_top_k ? least_of_top(rule.top_k) : kLowestFloat;
    const TokenNoise noise(rule.seed);
    uint64_t total = 0;
    for (float floor = least;;) {
      const int winner = gumbel_max(noise, floor);
      if (rule.top_p >= 1) return winner;
      const float logit = Logit::to_float(logits_[winner]);
      if (logit >= largest_) return winner;
      floor = from_ordered(ordered(logit) + 1);
      if (total == 0) total = mass_from(least);
      if (static_cast<float>(mass_from(floor)) < rule.top_p * static_cast<float>(total)) {
        return winner;
      }
    }
  }

 private:
  using Storage = typename Logit::Storage;
  static constexpr int kBits = 8 * sizeof(Storage);
  using Values = float[kFragmentSize];

  /// With NaN past the end of the row.
  [[nodiscard]] Fragment<kBits> load_by_elements(int first) const {
    Fragment<kBits> fragment = {};
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      uint32_t bits = 0xFFFFFFFF >> (32 - kBits);
      if (first + i < vocabulary_) {
        const Storage element = logits_[first + i];
        memcpy(&bits, &element, sizeof(element));
      }
      fragment.words[i * kBits / 32] |= bits << i * kBits % 32;
    }
    return fragment;
  }

  /// Calls `visit(values, first token)` for this thread's fragments of the row, in order.
  template <class Visitor>
  __forceinline__ void for_each_fragment(Visitor visit) const {
    const auto widen_and_visit = [&](const Fragment<kBits>& fragment, int first) {
      Values values;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        values[i] = kBits == 32 ? __uint_as_float(fragment.at(i)) : Logit::to_float(fragment.at(i));
      }
      visit(values, first);
    };
    const int stride = Cluster::threads() * kFragmentSize;
    const int whole =
        reinterpret_cast<uint64_t>(logits_) % 16 == 0 ? vocabulary_ - kFragmentSize + 1 : 0;
    int first = Cluster::thread() * kFragmentSize;
    while (first < whole) {
      constexpr int kDepth = 64 / kBits;
      Fragment<kBits> fragments[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int next = first + i * stride;
        if (next < whole) fragments[i] = *reinterpret_cast<const Fragment<kBits>*>(logits_ + next);
      }
#pragma unroll
      for (int i = 0; i < kDepth && first < whole; ++i, first += stride) {
        widen_and_visit(fragments[i], first);
      }
    }
#pragma unroll 1
    for (; first < vocabulary_; first += stride) widen_and_visit(load_by_elements(first), first);
  }

  static float largest_of(const Values& values) {
    float largest = values[0];
#pragma unroll
    for (int i = 1; i < kFragmentSize; ++i) largest = fmaxf(largest, values[i]);
    return largest;
  }

  Best combine(Best best) {
    const uint64_t key = cluster_.reduce<Maximum>(uint64_t{ordered(best.value)} << 32 |
                                                  ~static_cast<uint32_t>(best.token));
    return {from_ordered(key >> 32), static_cast<int>(~key)};
  }

  Best find_largest() {
    Best best{minus_infinity(), 0};
    for_each_fragment([&](const Values& values, int first) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) best.offer(values[i], first + i);
    });
    return combine(best);
  }

  /// A finite floor that the k-th largest logit reaches, and no smaller one does.
  float least_of_top(int k) {
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - kKeyBits; shift -= 8) {
      for_each_fragment([&](const Values& values, int) {
        if (ordered(fmaxf(largest_of(values), minus_infinity())) < found) return;
#pragma unroll
        for (const float value : values) {
          const uint32_t digit = (ordered(fmaxf(value, minus_infinity())) ^ found) >> shift;
          if (digit < kDigits) cluster_.count(digit);
        }
      });
      const Place place = cluster_.find(k);
      found |= place.digit << shift;
      k = place.rank;
    }
    return fmaxf(from_ordered(found), kLowestFloat);
  }

  /// log2 of a probability, over the largest one.
  [[nodiscard]] float log_weight(float logit) const { return (logit - largest_) * sharpness_; }

  /// The winner among the logits from `floor` up, of which the largest is one.
  int gumbel_max(const TokenNoise& noise, float floor) {
    Best best{minus_infinity(), 0};
    for_each_fragment([&](const Values& values, int first) {
      if (!(largest_of(values) >= floor)) return;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        const float time = fminf(exponential_noise(noise.bits(first + i)), 33);
        const float score = log_weight(values[i]) - fast_log2(time);
        best.offer(values[i] >= floor ? score : minus_infinity(), first + i);
      }
    });
    return combine(best).token;
  }

  /// The weights of the logits from `floor` up, in units of 2^-40.
  uint64_t mass_from(float floor) {
    uint64_t mass = 0;
    for_each_fragment([&](const Values& values, int) {
      if (!(largest_of(values) >= floor)) return;
      float sum = 0;
#pragma unroll
      for (const float value : values) sum += value >= floor ? fast_exp2(log_weight(value)) : 0;
      mass += static_cast<uint64_t>(sum * 0x1p40f);
    });
    return cluster_.reduce<Sum>(mass);
  }

  const Storage* logits_;
  int vocabulary_;
  Cluster& cluster_;
  float largest_ = 0;
  float sharpness_ = 0;
};

template <class Logit, int kKeyBits>
void sample(const SampleArguments& arguments) {
  __shared__ Cluster::Shared shared;
  pdl_launch_dependents();
  Cluster cluster(shared);
  pdl_wait();
  const SampleRule rule(arguments, blockIdx.y);
  const int token = Sampler<Logit, kKeyBits>(arguments, cluster).choose(rule, arguments.status);
  // The cluster has synchronised since it read the seed.
  if (Cluster::thread() != 0) return;
  arguments.tokens[blockIdx.y] = token;
  if (rule.has_seed) arguments.seeds[blockIdx.y] = TokenNoise::next_seed(rule.seed);
}

}  // namespace sluice::device
