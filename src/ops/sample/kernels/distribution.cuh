#pragma once

// The softmax of a row, cut by min-p, top-k and top-p. Together they come to a floor, which is the
// least logit that is kept.
//
// The k-th largest of the threads' maxima is a bound that at least k logits reach, and seldom many
// more. So one pass makes a shortlist that settles top-k, top-p and the top n. Where it cannot,
// with a large k, a wide nucleus or many ties, a radix select goes over the whole row.

#include "ops/sample/kernels/shortlist.cuh"

namespace sluice::device {

struct Truncation {
  float temperature = 1;
  float min_p = 0;
  int top_k = 0;
  float top_p = 1;
};

struct DistributionStorage {
  /// Lanes add to copies of the histogram, since most logits have one of a few first digits.
  static constexpr int kCopies = 16;

  Shortlist list;
  alignas(16) uint32_t histograms[kDigits][kCopies];
};

/// Every thread of the cluster makes the same calls, and gets the same answers. A weight is a
/// probability over the largest one, and a mass is a sum of weights.
template <class Logit>
class Distribution {
 public:
  Distribution(const Row<Logit>& row, Best own_largest, Cluster& cluster,
               DistributionStorage& shared)
      : row_(row), own_largest_(own_largest.value), cluster_(cluster), shared_(shared) {
    largest_ = combine(own_largest);
  }

  [[nodiscard]] Best largest() const { return largest_; }
  [[nodiscard]] float logit(int token) const { return row_.at(token); }

  /// Once. Without `needs_mass`, only draw() may follow. `top` is the most for write_top().
  __forceinline__ void truncate(const Truncation& cut, int top, bool needs_mass) {
    if (largest_.value == minus_infinity()) return;
    sharpness_ = kLog2E / cut.temperature;
    if (cut.min_p > 0) {
      floor_ = fmaxf(floor_, fmaf(cut.temperature, logf(fminf(cut.min_p, 1)), largest_.value));
    }
    int top_k = cut.top_k > 0 && cut.top_k < row_.size ? cut.top_k : 0;
    float top_p = cut.top_p;
    const int wanted = max(top, top_k > kMostListed ? 0 : top_k > 0 ? top_k : top_p < 1 ? 64 : 0);
    bool has_mass = false;
    if (wanted > 0) {
      has_mass = top_k == 0;
      if (settle_by_list(wanted, top_k, top_p)) return;
    }

    // Top-k and then top-p, by one copy of the code.
#pragma unroll 1
    for (;;) {
      if (top_k == 0) {
        if (!has_mass && (needs_mass || top_p < 1)) mass_ = mass_from(floor_);
        if (top_p >= 1 || !needs_mass) break;
      }
      floor_ = radix_select(top_k, top_p);
      if (top_k == 0) top_p = 1;
      top_k = 0;
      has_mass = false;
    }
    open_top_p_ = top_p;
  }

  /// Whether all that is kept is in the shortlist, so that a draw reads no row.
  [[nodiscard]] bool is_listed() const { return kept_ > 0; }
  [[nodiscard]] float mass() const { return mass_; }
  [[nodiscard]] float weight(float logit) const { return weight_from(floor_, logit); }
  [[nodiscard]] float logprob(float logit) const {
    return logit >= floor_ ? log_weight(logit) * 0.6931471806f - logf(mass_) : minus_infinity();
  }

  /// Calls `write(rank, token, logprob)` in one thread for each of the `top` likeliest tokens, and
  /// with -1 for any that are lacking.
  template <class Writer>
  __forceinline__ void write_top(int top, Writer write) {
    uint64_t own = key_of({minus_infinity(), 0});
    if (listed_ <= Shortlist::kCapacity) {
      if (block_thread() < min(top, listed_)) own = shared_.list.sorted[block_thread()];
    } else {
      uint64_t last = ~uint64_t{0};
#pragma unroll 1
      for (int rank = 0; rank < top; ++rank) {
        last = largest_below(last);
        if (block_thread() == rank) own = last;
      }
    }
    if (cluster_thread() >= top) return;
    const Best entry = from_key(own);
    write(block_thread(), entry.value >= floor_ ? entry.token : -1, logprob(entry.value));
  }

  /// The token that the kernel without options draws. As there, a winner that lies outside a top-p
  /// that is still open is dropped, with all that are no larger.
  __forceinline__ int draw(const TokenNoise& noise) {
#pragma unroll 1
    for (float floor = floor_;;) {
      const int winner = gumbel_max(noise, floor, [&](Values& values, int) {
#pragma unroll
                           for (float& value : values) {
                             value = value >= floor ? log_weight(value) : minus_infinity();
                           }
                         }).token;
      if (open_top_p_ >= 1) return winner;
      const float its_logit = logit(winner);
      if (its_logit >= largest_.value) return winner;
      floor = from_ordered(ordered(its_logit) + 1);
      if (mass_from(floor) < open_top_p_ * mass_) return winner;
    }
  }

  /// A draw by other weights, to which `reweigh(logits, first token)` turns a fragment. -1 if all
  /// are 0.
  template <class Reweigh>
  __forceinline__ int draw_by(const TokenNoise& noise, Reweigh reweigh) {
    const Best winner = gumbel_max(noise, floor_, [&](Values& values, int first) {
      reweigh(values, first);
#pragma unroll
      for (float& value : values) value = fast_log2(value);
    });
    return winner.value > minus_infinity() ? winner.token : -1;
  }

  template <class Reweigh>
  __forceinline__ float mass_by(Reweigh reweigh) {
    uint64_t mass = 0;
    for_each_from(floor_, [&](Values& values, int first) {
      reweigh(values, first);
      float sum = 0;
#pragma unroll
      for (const float value : values) sum += value;
      mass += to_fixed(sum);
    });
    return from_fixed(cluster_.reduce<Sum>(mass));
  }

 private:
  static constexpr int kMostListed = Shortlist::kCapacity / 2;

  /// Masses are added as integers, in any order.
  static uint64_t to_fixed(float mass) { return static_cast<uint64_t>(mass * 0x1p40f); }
  static float from_fixed(uint64_t mass) { return static_cast<float>(mass) * 0x1p-40f; }

  Best combine(Best best) { return from_key(cluster_.reduce<Maximum>(key_of(best))); }

  /// In base 2. The minimum gives 0 where the logit and the largest are both infinite.
  [[nodiscard]] float log_weight(float logit) const {
    return fminf((logit - largest_.value) * sharpness_, 0);
  }
  [[nodiscard]] float weight_from(float floor, float logit) const {
    return logit >= floor ? fast_exp2(log_weight(logit)) : 0;
  }
  [[nodiscard]] uint64_t fragment_mass(const Values& values, float floor) const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum += weight_from(floor, value);
    return to_fixed(sum);
  }

  /// Visits at least the kept logits from `floor` up. A listed one is a fragment of its own.
  template <class Visitor>
  __forceinline__ void for_each_from(float floor, Visitor visit) const {
    if (!is_listed()) {
      row_.for_each_in_turn([&](Values& values, int first) {
        if (largest_of(values) >= floor) visit(values, first);
      });
    } else if (cluster_thread() < kept_) {
      const Best entry = from_key(shared_.list.sorted[block_thread()]);
      const int first = entry.token & -kFragmentSize;
      Values values;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        values[i] = first + i == entry.token ? entry.value : minus_infinity();
      }
      visit(values, first);
    }
  }

  float mass_from(float floor) {
    uint64_t mass = 0;
    row_.for_each([&](const Values& values, int) { mass += fragment_mass(values, floor); });
    return from_fixed(cluster_.reduce<Sum>(mass));
  }

  template <class ToLogWeights>
  __forceinline__ Best gumbel_max(const TokenNoise& noise, float floor, ToLogWeights convert) {
    Best best{minus_infinity(), 0};
    for_each_from(floor, [&](Values& values, int first) {
      convert(values, first);
      // Half at a time, as eight draws side by side would spill registers.
      constexpr int kHalf = kFragmentSize / 2;
#pragma unroll 1
      for (int half = first; half < first + kFragmentSize; half += kHalf) {
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
          const float time = fminf(exponential_noise(noise.bits(half + i)), 33);
          best.offer(values[i] - fast_log2(time), half + i);
          values[i] = values[i + kHalf];
        }
      }
    });
    return combine(best);
  }

  uint64_t largest_below(uint64_t limit) {
    uint64_t best = key_of({minus_infinity(), 0});
    row_.for_each([&](const Values& values, int first) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        const uint64_t key = key_of({fmaxf(values[i], minus_infinity()), first + i});
        if (key < limit && key > best) best = key;
      }
    });
    return cluster_.reduce<Maximum>(best);
  }

  /// The floor, or more if at least `wanted` logits still reach it. The 16 high bits of a key are
  /// two digits, but their distance from the largest key is one if it is within a factor of 4.
  float bound_for(int wanted) {
    constexpr uint32_t kLast = kDigits - 1;
    const uint32_t key = ordered(own_largest_) >> 16;
    const uint32_t top = ordered(largest_.value) >> 16;
    uint32_t found = 0;
#pragma unroll 1
    for (int round = 0; round < 3; ++round) {
      const uint32_t digit = round == 0   ? kLast - min(top - key, kLast)
                             : round == 1 ? key >> 8
                                          : key ^ found << 8;
      if (digit < kDigits) cluster_.count(digit);
      const Place place = cluster_.find<true>(wanted);
      if (round > 0) {
        found = found << 8 | place.digit;
        wanted = place.rank;
      } else if (place.digit > 0) {
        found = top - (kLast - place.digit);
        break;
      }
    }
    return from_ordered(max(found << 16, ordered(floor_)));
  }

  /// Lists the `wanted` largest logits, and with no top-k sums the mass. False if the floor is not
  /// among them.
  __forceinline__ bool settle_by_list(int wanted, int top_k, float top_p) {
    Shortlist& list = shared_.list;
    list.clear();
    const float bound = bound_for(wanted);
    uint64_t mass = 0;
    if (own_largest_ >= (top_k > 0 ? bound : floor_)) {
      row_.for_each([&](const Values& values, int first) {
        if (top_k == 0) mass += fragment_mass(values, floor_);
        list.offer(values, first, bound);
      });
    }
    mass_ = from_fixed(cluster_.reduce<Sum>(mass));
    Shortlist::Standing standing;
    listed_ = list.sort([&](float logit) { return to_fixed(weight(logit)); }, standing);
    if (listed_ > Shortlist::kCapacity || top_k > kMostListed) return false;
    if (top_k == 0 && top_p >= 1) return true;

    bool is_kept = standing.larger < (top_k > 0 ? top_k : listed_);
    int kept = __syncthreads_count(is_kept);
    const float listed_mass = from_fixed(list.mass_through[kept - 1]);
    if (top_p < 1) {
      const float limit = top_p * (top_k > 0 ? listed_mass : mass_);
      if (listed_mass < limit) return false;
      kept = __syncthreads_count(is_kept && from_fixed(standing.mass_above) < limit);
    }
    kept_ = kept;
    floor_ = from_key(list.sorted[kept - 1]).value;
    mass_ = from_fixed(list.mass_through[kept - 1]);
    return true;
  }

  /// The floor of top-k, or if that is 0 of top-p. There a token counts as its share of 2^30, which
  /// is dithered so that the errors of many small ones cancel.
  __forceinline__ float radix_select(int top_k, float top_p) {
    constexpr int kCopies = DistributionStorage::kCopies;
    const float scale = 0x1p30f / mass_;
    uint32_t found = 0;
    int rank = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - row_.key_bits(); shift -= 8) {
      static_assert(sizeof(shared_.histograms) == kSampleThreads * sizeof(uint4));
      reinterpret_cast<uint4*>(shared_.histograms)[block_thread()] = {};
      __syncthreads();
      row_.for_each([&](const Values& values, int first) {
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) {
          const uint32_t digit = (ordered(values[i]) ^ found) >> shift;
          if (!(values[i] >= floor_) || digit >= kDigits) continue;
          const float dither = static_cast<float>((first + i) * 0x9E3779B9U >> 8) * 0x1p-24f;
          const auto share = static_cast<uint32_t>(fmaf(weight(values[i]), scale, dither));
          atomicAdd(&shared_.histograms[digit][block_thread() % kCopies], top_k > 0 ? 1 : share);
        }
      });
      __syncthreads();
      uint32_t count = 0;
      if (block_thread() < kDigits) {
#pragma unroll
        for (const uint32_t part : shared_.histograms[block_thread()]) count += part;
        cluster_.count(block_thread(), count);
      }
      if (shift == 24) {
        const auto total = static_cast<int>(cluster_.reduce<Sum>(count));
        rank = top_k > 0 ? top_k : static_cast<int>(ceilf(top_p * static_cast<float>(total)));
        rank = min(max(rank, 1), total);
      }
      const Place place = cluster_.find<true>(rank);
      found |= place.digit << shift;
      rank = place.rank;
    }
    return from_ordered(max(found, ordered(floor_)));
  }

  Row<Logit> row_;
  float own_largest_;
  Cluster& cluster_;
  DistributionStorage& shared_;
  Best largest_;
  float sharpness_ = 1;
  float floor_ = kLowestFloat;
  float mass_ = 1;
  float open_top_p_ = 1;  ///< A top-p that the floor does not stand for yet.
  int listed_ = 0;
  int kept_ = 0;  ///< If all kept tokens are in the shortlist, how many they are.
};

}  // namespace sluice::device
