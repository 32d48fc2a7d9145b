#pragma once

// The consumers' loop for sequences of up to 64 rows, as when drafts are verified. It is decode
// with wgmma, transposed: S^T = K Q^T and O^T = V^T P^T. Keys and values are then the operands
// in registers, so e4m3 is widened only once, and the tensor cores' time follows the rows. Keys are
// loaded while P V runs, and values while Q K^T does.
//
// With a pair of KV heads, every row is multiplied by both, and keeps the results of its own.

#include "attention/kernels/masks.cuh"
#include "attention/kernels/merge_decode.cuh"
#include "attention/kernels/transposed_softmax.cuh"
#include "attention/kernels/verify_queries.cuh"
#include "device/store_matrices.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device::attention {

/// One work of up to kRows rows, by one warpgroup.
template <Tiling kTiling, class Element, class Mask, int kRows>
struct VerifyWork {
  using Shared = SharedMemory<kTiling>;
  using Softmax = TransposedSoftmax<kTiling, kRows>;
  static constexpr bool kIsFp8 = kTiling.cache_bytes == 1;
  /// E4M3 widens to f16 in a quarter of the instructions that bf16 takes.
  using Operand = Choose<kIsFp8, F16, Element>;
  static constexpr int kHeads = kTiling.pairs_heads ? 2 : 1;
  static constexpr int kKeySteps = kHeads * kTiling.head_dim / 16;
  static constexpr int kValueTiles = kHeads * divide_up(kTiling.value_dim, 64);
  static constexpr int kTileSteps = kTiling.keys / 64;
  static constexpr int kThreads = 4 * kWarpSize;
  /// Or they would not fit beside the keys and the scores.
  static constexpr bool kLoadsValuesEarly = kRows + 4 * kKeySteps <= 80;

  const Arguments& arguments;
  const Work& work;
  int warp;
  typename Shared::Keys& keys;
  typename Shared::Values& values;
  Softmax softmax;
  float accum[kValueTiles][kRows / 2] = {};
  uint32_t key_words[kKeySteps][4];
  uint32_t value_words[kValueTiles][4][4];

  __forceinline__ void run(uint32_t queries, float query_scale) {
    const Mask mask = Mask::of(arguments, work);
    const KeyRange live = work.live;
    int first_key = work.first_key;
    uint32_t left = __shfl_sync(kAllLanes, work.tiles, 0) * kTileSteps;
    const uint32_t second_rows = kHeads > 1 ? rows_of_second_head() : 0;
    take_keys(left);
#pragma unroll 1
    for (; left > 0; --left, first_key += 64) {
      const KeyRange own{live.begin - first_key, live.end - first_key};
      float by_head[kHeads][kRows / 2];
      start_scores(by_head, queries);
      if constexpr (kLoadsValuesEarly) take_values(left, own);
      warpgroup_wait<0>();
      pin(by_head);
      auto& scores = by_head[0];
      unroll<(kHeads - 1) * kRows / 2>([&](auto i) {
        if (second_rows >> Softmax::own_row(i) & 1) scores[i] = by_head[kHeads - 1][i];
      });
      softmax.weigh(arguments, work, mask, warp, first_key, query_scale, scores, accum);
      store_weights(scores);
      if constexpr (!kLoadsValuesEarly) take_values(left, own);
      start_values();
      take_keys(left - 1);
      warpgroup_wait<0>();
      unroll<kValueTiles>([&](auto tile) { pin(accum[tile]); });
    }
    sync_consumers<kThreads>();
    leave();
  }

  /// In the last stage, where a work leaves its accumulators as rows. The swizzle spreads a
  /// warp's stores, and the merge's loads, over all banks.
  static float* place_of(uint32_t stage, uint32_t row, uint32_t column) {
    static_assert(kRows * kValueTiles * 64 * 4 <= kTiling.stage_bytes());
    return shared_pointer<float>(stage) + row * kValueTiles * 64 +
           (column ^ row / 2 % 4 * 8 ^ column / 32 % 4 * 4);
  }

 private:
  /// Both go by the steps of 64 keys that are left. The last tile stays, as room for the merge.
  static uint32_t first_in_tile(uint32_t left) { return left % kTileSteps * 64; }
  static bool releases(uint32_t left) { return left > 1 && (left - 1) % kTileSteps == 0; }

  /// A bit for each of the lane's own.
  [[nodiscard]] uint32_t rows_of_second_head() const {
    uint32_t bits = 0;
    unroll<kRows / 4>([&](auto own) {
      bits |= Row(arguments, Softmax::row_of(own)).has_second_head(arguments) << own;
    });
    return bits;
  }

  /// After the last step it reads that tile again, which is cheaper than a branch.
  __forceinline__ void take_keys(uint32_t left) {
    keys.wait_until_full();
    const int lane = lane_index();
    const uint32_t first = keys.buffer() + Shared::template tile_offset<0>(first_in_tile(left), 0);
    unroll<kIsFp8 ? divide_up(kKeySteps, 2) : kKeySteps>([&](auto load) SLUICE_INLINE {
      uint32_t words[4];
      load_matrices(
          kIsFp8 ? words : key_words[load],
          first + Shared::template tile_offset<0>(16 * warp + lane % 16, 2 * load + lane / 16));
#pragma unroll
      for (int i = 0; kIsFp8 && i < min(8, 4 * (kKeySteps - 2 * load)); ++i)
        key_words[2 * load + i / 4][i % 4] =
            widen_e4m3_pair<F16>(words[i / 4 * 2 + i % 2], i / 2 % 2);
    });
    if (releases(left)) keys.pop();
  }

  /// A warp has 16 of each 64 columns. A lane's two are g and g + 8 or, of e4m3, 2g and 2g + 1.
  __forceinline__ void take_values(uint32_t left, KeyRange live) {
    values.wait_until_full();
    const int lane = lane_index();
    const uint32_t first =
        values.buffer() + Shared::template tile_offset<1>(first_in_tile(left), 0);
    // A word has two keys of one of each 8, and in bf16 a lane gets two such words.
    constexpr int kWords = kIsFp8 ? 8 : 16;
    uint32_t words[kValueTiles][kWords];
    unroll<kValueTiles * kWords / 4>([&](auto i) SLUICE_INLINE {
      constexpr int kTile = i / (kWords / 4), kLoad = i % (kWords / 4);
      const uint32_t key = kIsFp8 ? lane : lane / 16 * 8 + lane % 8;
      const uint32_t column = kIsFp8 ? 4 * kTile + warp : 8 * kTile + 2 * warp + lane / 8 % 2;
      load_transposed_matrices(words[kTile] + 4 * kLoad,
                               first +
                                   Shared::template tile_offset<1>(kLoad * (kIsFp8 ? 32 : 16), 0) +
                                   Shared::template tile_offset<1>(key, column));
    });
    if (releases(left)) values.pop();
    if (kTiling.tma && __any_sync(kAllLanes, live.begin > 0 || live.end < 64)) {
      unroll<kValueTiles * kWords>([&](auto i) {
        words[i / kWords][i % kWords] &= live_mask(live, i % kWords / (kWords / 8) * 8);
        pin(words[i / kWords][i % kWords]);  // Or the branch would become predicates.
      });
    }
    unroll<16 * kValueTiles>([&](auto i) {
      uint32_t& operand = value_words[i / 16][i / 4 % 4][i % 4];
      if constexpr (kIsFp8) {
        operand = widen_e4m3_pair<F16>(__byte_perm(words[i / 16][i % 16 / 2], 0, 0x3120), i % 2);
      } else {
        operand = words[i / 16][i % 16];
      }
    });
  }

  __forceinline__ void start_scores(float (&scores)[kHeads][kRows / 2], uint32_t queries) {
    const uint64_t b = swizzled_descriptor(__shfl_sync(kAllLanes, queries, 0));
    unroll<kKeySteps>([&](auto step) { pin(key_words[step]); });
    warpgroup_fence();
    unroll<kKeySteps>([&](auto i) SLUICE_INLINE {
      constexpr int kHead = i % kHeads, kStep = i / kHeads;
      wgmma_rs<kRows>(scores[kHead], key_words[kHead * kKeySteps / kHeads + kStep],
                      b + (kStep / 4 * Shared::kQueryChunkPitch + kStep % 4 * 32) / 16, kStep > 0);
    });
    warpgroup_commit();
  }

  /// As the B operand: each row's 64 keys make a chunk.
  __forceinline__ void store_weights(const float (&weights)[kRows / 2]) const {
    const int lane = lane_index();
    const uint32_t first =
        Shared::scratch() + swizzled_offset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    unroll<kRows / 16>([&](auto group) {
      const auto word = [&](int i) {
        return Operand::pair(weights[8 * group + 2 * i], weights[8 * group + 2 * i + 1]);
      };
      store_transposed_matrices(first + group * 16 * kChunkBytes, word(0), word(1), word(2),
                                word(3));
    });
    fence_proxy_async();
  }

  __forceinline__ void start_values() {
    const uint64_t b = swizzled_descriptor(Shared::scratch());
    unroll<4 * kValueTiles>([&](auto i) { pin(value_words[i / 4][i % 4]); });
    unroll<kValueTiles>([&](auto tile) { pin(accum[tile]); });
    sync_consumers<kThreads>();
    warpgroup_fence();
    unroll<4 * kValueTiles>([&](auto i) SLUICE_INLINE {
      constexpr int kTile = i % kValueTiles, kStep = i / kValueTiles;
      wgmma_rs<kRows>(accum[kTile], value_words[kTile][kStep], b + 2 * kStep);
    });
    warpgroup_commit();
  }

  __forceinline__ void leave() const {
    softmax.leave(warp);
    const int lane = lane_index();
    unroll<kValueTiles * kRows / 4>([&](auto i) SLUICE_INLINE {
      constexpr int kTile = i / (kRows / 4), kRow = i % (kRows / 4);
      const float* own = accum[kTile] + kRow / 2 * 4 + kRow % 2;
      const auto at = [&](int column) {
        return place_of(keys.buffer(), lane % 4 * 2, 64 * kTile + 16 * warp + column) +
               (kRow / 2 * 8 + kRow % 2) * kValueTiles * 64;
      };
      if constexpr (kIsFp8) {
        *reinterpret_cast<float2*>(at(lane / 4 * 2)) = {own[0], own[2]};
      } else {
        *at(lane / 4) = own[0], *at(lane / 4 + 8) = own[2];
      }
    });
  }
};

template <Tiling kTiling, class Element, class Mask>
struct VerifyLoop {
  using Shared = SharedMemory<kTiling>;
  using Merger = DecodeMerger<kTiling, Element, false>;
  template <int kRows>
  using OfRows = VerifyWork<kTiling, Element, Mask, kRows>;

  static __forceinline__ void run(const Arguments& arguments, int warp) {
    auto queries = Shared::Queries::start();
    auto keys = Shared::Keys::start();
    auto values = Shared::Values::start();
    Attendance attendance{&arguments.tile_counter->blocks_started};
    attendance.sign_in();
#pragma unroll 1
    for (auto works = Shared::Works::start();; works.pop()) {
      const Work& work = Shared::next_work(works);
      const int rows = __shfl_sync(kAllLanes, work.tokens * arguments.pack, 0);
      if (rows == 0) return;
      queries.wait_until_full();
      attendance.ask();
      const float scale =
          VerifyQueries<kTiling, Element>::prepare(arguments, work, queries.buffer());
      if (kTiling.pairs_heads || rows <= 32) {
        OfRows<32>{arguments, work, warp, keys, values}.run(queries.buffer(), scale);
      } else if constexpr (!kTiling.pairs_heads) {
        if (rows <= 48) {
          OfRows<48>{arguments, work, warp, keys, values}.run(queries.buffer(), scale);
        } else {
          OfRows<64>{arguments, work, warp, keys, values}.run(queries.buffer(), scale);
        }
      }
      queries.pop();

      const auto total_of = [&](uint32_t unit) SLUICE_INLINE {
        const uint32_t row = unit / Merger::kRowUnits;
        typename Merger::Unit total{.statistics = TransposedSoftmax<kTiling, 64>::total_of(row)};
        const bool is_second =
            kTiling.pairs_heads && Row(arguments, row).has_second_head(arguments);
        unroll<Merger::kQuads>([&](auto quad) {
          const uint32_t column = is_second * kTiling.value_dim +
                                  4 * (unit % Merger::kRowUnits * Merger::kQuads + quad);
          total.accum[quad] =
              *reinterpret_cast<const float4*>(OfRows<64>::place_of(keys.buffer(), row, column));
        });
        return total;
      };
      Merger(arguments, work, Place<kTiling>(0))
          .merge(
              attendance, [] {}, total_of,
              [&] {
                if constexpr (kTiling.tma) fence_proxy_async();
                keys.pop();
                values.pop();
              });
      __syncwarp();
    }
  }
};

}  // namespace sluice::device::attention
