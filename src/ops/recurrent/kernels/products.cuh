#pragma once

// The products of a chunk's queries and keys with the keys before them. Each warp has 16 tokens,
// and block d of its results is the one that lies d blocks left of the diagonal.

#include "ops/recurrent/kernels/gates.cuh"
#include "ops/recurrent/kernels/tiles.cuh"

namespace sluice::device::recurrent {

template <Shape kShape>
struct Products {
  static constexpr int kSteps = divide_up(kShape.key_dim, 16);

  uint32_t queries;
  uint32_t keys;
  int warp;
  float query_key[4][8] = {};
  float key_key[4][8] = {};
  float query_query[8] = {};  ///< Only its diagonal is used.

  /// With no decay. KDA takes only its diagonal from here.
  __forceinline__ void multiply() {
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step) {
      const Fragment query = Fragment::load(queries, warp, step);
      const Fragment key = Fragment::load(keys, warp, step);
      if constexpr (kShape.is_delta()) add_product<BF16>(query_query, query.words, query);
      add(0, query, key, key);
#pragma unroll
      for (int d = 1; d < 4; ++d)
        if (!kShape.is_kda() && d <= warp) add(d, query, key, Fragment::load(keys, warp - d, step));
    }
  }

  /// KDA's decay between two tokens differs by channel, so it must go into the operands. Neither
  /// factor overflows if both are taken to a token between the two. So each block of 16 is halved
  /// four times, and each pair of tokens is multiplied at the level which parts them.
  __forceinline__ void multiply_decayed(const float* sums) {
#pragma unroll 1
    for (int half = 1; half < 16; half *= 2) {
      float with_query[8] = {}, with_key[8] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Decays decays(sums, warp, step,
                            [&](int row) { return (row & -2 * half) + half - 1; });
        const Fragment key = decays.times(Fragment::load(keys, warp, step));
        add_product<BF16>(with_query, decays.times(Fragment::load(queries, warp, step)).words, key);
        add_product<BF16>(with_key, key.words, key);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int parting = Fragment::row(i / 2) ^ (Fragment::column(i / 2) + i % 2);
        if (parting >= half) query_key[0][i] = with_query[i], key_key[0][i] = with_key[i];
      }
    }
    const auto before_own = [&](int /*row*/) { return 16 * warp - 1; };
#pragma unroll 1
    for (int step = 0; step < (warp > 0 ? kSteps : 0); ++step) {
      const Decays decays(sums, warp, step, before_own);
      const Fragment query = decays.times(Fragment::load(queries, warp, step));
      const Fragment key = decays.times(Fragment::load(keys, warp, step));
#pragma unroll
      for (int d = 1; d < 4; ++d) {
        if (d > warp) break;
        add(d, query, key,
            Decays(sums, warp - d, step, before_own).times(Fragment::load(keys, warp - d, step)));
      }
    }
  }

 private:
  /// Between each token of a fragment and its pivot, from the running sums of log2 decays.
  struct Decays {
    uint32_t factors[4];

    __forceinline__ Decays(const float* sums, int block, int step, const auto& pivot_of) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto sum_at = [&](int row) {
          return *reinterpret_cast<const float2*>(sums + row * kShape.decay_pitch() + 16 * step +
                                                  Fragment::column(i));
        };
        const int row = 16 * block + Fragment::row(i), pivot = pivot_of(row);
        const float2 later = sum_at(max(row, pivot)), earlier = sum_at(min(row, pivot));
        factors[i] = BF16::pair(fast_exp2(later.x - earlier.x), fast_exp2(later.y - earlier.y));
      }
    }
    [[nodiscard]] Fragment times(Fragment fragment) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.words[i] = BF16::multiply(fragment.words[i], factors[i]);
      return fragment;
    }
  };

  void add(int d, const Fragment& query, const Fragment& key, const Fragment& earlier) {
    add_product<BF16>(query_key[d], query.words, earlier);
    if constexpr (kShape.is_delta()) add_product<BF16>(key_key[d], key.words, earlier);
  }
};

}  // namespace sluice::device::recurrent
