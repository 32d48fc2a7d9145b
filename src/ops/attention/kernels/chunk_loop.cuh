#pragma once

// A block's attention for up to 8 heads over a latent cache. Each warp has one chunk, 64 columns,
// of all queries and keys, so the block holds each accumulator once. The GEMMs are transposed as in
// pack_loop.cuh.
//
//   each chunk's part of the scores --> barrier --> warp h adds them, and weighs for head h
//   --> barrier --> each chunk of the values

#include "attention/kernels/masks.cuh"
#include "attention/kernels/softmax.cuh"
#include "ops/attention/kernels/latent_storage.cuh"

namespace sluice::device::attention {

template <Tiling kTiling, class Element>
class ChunkLoop {
  using Storage = LatentStorage<kTiling>;
  static constexpr int kChunkColumns = kChunkBytes / 2;

 public:
  static constexpr int kSteps = kChunkColumns / 16;
  static_assert(kTiling.value_dim == kLatentPack * kChunkColumns, "a warp has a head and a chunk");

  float accum[kSteps][4] = {};
  /// Of the warp's head. Each lane adds only its own keys.
  RowStatistics head{};

  __forceinline__ ChunkLoop(const Arguments& arguments, const Work& work, int warp) : warp_(warp) {
    const int own_head = work.first_head + min(lane_index() / 4, work.heads - 1);
    const auto* words = reinterpret_cast<const uint32_t*>(
        arguments.query + work.first_token * arguments.query_stride +
        own_head * arguments.query_head_stride + warp * kChunkColumns);
    unroll<2 * kSteps>([&](auto i) { query_[i] = words[4 * i + lane_index() % 4]; });
  }

  /// `keys` is the tile's address.
  __forceinline__ void score(int tile, uint32_t keys) const {
    const int lane = lane_index();
    const uint32_t own = keys + offset(lane % 16, lane / 16);
    float chains[2][4] = {};
    uint32_t a[kSteps][4];
    unroll<kSteps>([&](auto step) { load_matrices(a[step], own ^ 32 * step); });
    unroll<kSteps>(
        [&](auto step) { warp_mma<Element>(chains[step % 2], a[step], query_ + 2 * step); });
    unroll<4>([&](auto i) {
      Storage::get()
          .scores[warp_][lane % 4 * 2 + i % 2][tile * kAppendKeys + i / 2 * 8 + lane / 4] =
          chains[0][i] + chains[1][i];
    });
  }

  /// The block's first `live` keys count. Others may hold anything. A lane has four.
  __forceinline__ void weigh(const Arguments& arguments, int live) {
    static_assert(Storage::kKeys == 4 * kWarpSize);
    Storage& storage = Storage::get();
    const int first = 4 * lane_index();
    float scores[4] = {};
    unroll<kTiling.chunks(0)>([&](auto chunk) {
      const auto [x, y, z, w] = *reinterpret_cast<float4*>(storage.scores[chunk][warp_] + first);
      scores[0] += x, scores[1] += y, scores[2] += z, scores[3] += w;
    });
    unroll<4>([&](auto i) { scores[i] = first + i < live ? scores[i] : minus_infinity(); });
    const float top =
        max_over_lanes<kWarpSize>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
    const float reference = fmaxf(kNoReference, top * arguments.logit_factor);
    for (float& score : scores) score = fast_exp2(fmaf(score, arguments.logit_factor, -reference));
    head = {reference, scores[0] + scores[1] + (scores[2] + scores[3])};
    *reinterpret_cast<uint2*>(storage.weights[warp_] + first) = {
        Element::pair(scores[0], scores[1]), Element::pair(scores[2], scores[3])};
  }

  __forceinline__ void add_values(int live) {
    const Storage& storage = Storage::get();
    const int lane = lane_index();
    uint32_t own = shared_address(storage.tiles) + offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
    for (int first = 0; first < live; first += kAppendKeys, own += Storage::kTileBytes) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(storage.weights[lane / 4] + first);
      const uint32_t weights[] = {pairs[lane % 4], pairs[4 + lane % 4]};
      const uint32_t masks[] = {live_mask({0, live}, first), live_mask({0, live}, first + 8)};
      uint32_t a[kSteps][4];
      unroll<kSteps>([&](auto step) { load_transposed_matrices(a[step], own ^ 32 * step); });
      unroll<4 * kSteps>([&](auto i) { a[i / 4][i % 4] &= masks[i % 4 / 2]; });
      unroll<kSteps>([&](auto step) { warp_mma<Element>(accum[step], a[step], weights); });
    }
  }

 private:
  /// Within a tile. The column is one of the warp's chunk.
  [[nodiscard]] uint32_t offset(uint32_t key, uint32_t column) const {
    return SharedMemory<kTiling>::template tile_offset<0>(key, 8 * warp_ + column);
  }

  const int warp_;
  uint32_t query_[2 * kSteps];  ///< The B operands of Q K^T.
};

}  // namespace sluice::device::attention
