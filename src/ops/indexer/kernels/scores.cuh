#pragma once

// A block is one warpgroup, and several share an SM, so that one's ReLUs hide another's MMAs. A
// tile of keys stays in registers, as the rows of A, and meets each of the block's tokens in turn,
// whose heads are the columns of B.

#include "device/predicated.cuh"
#include "device/unroll.cuh"
#include "ops/indexer/kernels/key_ring.cuh"

namespace sluice::device::indexer {

template <Tiling kTiling>
struct Scorer {
  static constexpr int kHeads = kTiling.heads;
  static constexpr int kSteps = kTiling.steps();
  static constexpr int kTokenBytes = kHeads * kMostDim;
  using Keys = uint32_t[kSteps][4];
  using Dots = float[kHeads / 2];

  const ScoreArguments& arguments;

  __forceinline__ void run() const {
    pdl_launch_and_wait();
    const attention::Batch& batch = arguments.batch;
    const int begin = blockIdx.x * arguments.window;
    const int end = min(begin + arguments.window, static_cast<int>(batch.tokens));
    if (blockIdx.y == 0 && begin + threadIdx.x < end)
      arguments.describe_row(begin + threadIdx.x, 0, 0);
    // With equal shares, the window's sequences are known.
    const bool searches = batch.query_starts != nullptr;
    const int last = searches ? batch.size : (end - 1) / batch.most_tokens + 1;
#pragma unroll 1
    for (int first = searches ? 0 : begin / batch.most_tokens; first < last; first += kWarpSize) {
      const attention::Sequence own = batch.sequence(first + lane_index());
      if (own.faulty && blockIdx.y == 0 && (!searches || blockIdx.x == 0))
        report(arguments.status, Fault::SequenceLength);
      const bool meets = max(own.first_token, begin) < min(own.first_token + own.tokens, end);
#pragma unroll 1
      for (uint32_t lanes = __ballot_sync(kAllLanes, meets); lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const attention::Sequence sequence{__shfl_sync(kAllLanes, own.first_token, lane),
                                           __shfl_sync(kAllLanes, own.tokens, lane), first + lane,
                                           __shfl_sync(kAllLanes, own.keys, lane)};
        const int token = max(sequence.first_token, begin);
        const int tokens = min(sequence.first_token + sequence.tokens, end) - token;
        const int offset = begin + threadIdx.x - token;
        if (blockIdx.y == 0 && offset >= 0 && offset < tokens)
          arguments.describe_row(token + offset, arguments.length_of(sequence, token + offset),
                                 sequence.origin);
        score_share(sequence, token, tokens);
      }
    }
  }

 private:
  static uint32_t queries_of(int token) {
    return shared_base() + kTiling.ring_bytes() + token * kTokenBytes;
  }
  static float* weights_of(int token) {
    return shared_pointer<float>(queries_of(kTiling.window)) + token * kHeads;
  }

  __forceinline__ void score_share(const attention::Sequence& sequence, int token,
                                   int tokens) const {
    const int longest = arguments.length_of(sequence, token + tokens - 1);
    const int each =
        max(divide_up(divide_up(longest, kTileKeys), gridDim.y), kTiling.least_tiles()) * kTileKeys;
    const int begin = blockIdx.y * each;
    const int end = min(begin + each, longest);
    if (begin >= end) return;
    const int warp_key = threadIdx.x / kWarpSize * 16;
    const int own_key = lane_index() / 4 + lane_index() % 2 * 8;
    __syncthreads();
    request_queries(token, tokens);
    KeyRing<kTiling> ring(arguments, sequence.origin, begin + warp_key, end);
    cp_async_wait<kTiling.stages>();
    fence_proxy_async();
    __syncthreads();
#pragma unroll 1
    for (int first = begin; first < end; first += kTileKeys) {
      Keys keys;
      const float scale = ring.take(keys, own_key);
      const int key = first + warp_key + own_key;
      float* score = arguments.scores + token * arguments.score_stride + key;
      // Token i sees the key if i is at least this.
      const int first_to_see = lane_index() % 4 < 2 ? key - (longest - tokens) : tokens;
      score_tile(keys, tokens, [&](int i, float sum) {
        store_if(i >= first_to_see, score, sum * scale);
        score += arguments.score_stride;
      });
    }
  }

  /// In each 16 weights, a lane's four are consecutive: those of columns 2t and 2t + 1 of each 8.
  __forceinline__ void request_queries(int token, int tokens) const {
    const int column = threadIdx.x % 8;
#pragma unroll 4
    for (uint32_t row = threadIdx.x / 8; row < tokens * kHeads; row += kThreads / 8) {
      const int head = row % kHeads;
      const int64_t own = token + row / kHeads;
      const bool exists = head < arguments.heads;
      const bool has_codes = exists && column < kTiling.dim / 16;
      cp_async<16>(queries_of(0) + swizzled_offset(row, column),
                   arguments.queries.at(0, own, exists ? head : 0) + (has_codes ? 16 * column : 0),
                   has_codes ? 16 : 0);
      if (column != 0) continue;
      const int place = head / 16 * 16 + head / 2 % 4 * 4 + head / 8 % 2 * 2 + head % 2;
      cp_async<4>(shared_address(weights_of(0) + row - head + place),
                  arguments.weights + own * arguments.weight_stride + (exists ? head : 0),
                  exists ? 4 : 0);
    }
    cp_async_commit();
  }

  template <class Store>
  static __forceinline__ void score_tile(const Keys& keys, int tokens, const Store& store) {
    if constexpr (kTiling.overlaps()) {
      if (tokens == kTiling.window) {
        Dots dots[2];
        multiply(dots[0], keys, 0);
        return unroll<kTiling.window>([&](auto i) SLUICE_INLINE {
          constexpr bool kHasNext = i + 1 < kTiling.window;
          if constexpr (kHasNext) multiply(dots[1 - i % 2], keys, i + 1);
          store(i, add_heads<kHasNext>(dots[i % 2], i));
        });
      }
    }
#pragma unroll 1
    for (int i = 0; i < tokens; ++i) {
      Dots dots;
      multiply(dots, keys, i);
      store(i, add_heads<0>(dots, i));
    }
  }

  /// With wgmma, it only starts.
  static __forceinline__ void multiply(Dots& dots, const Keys& keys, int token) {
    if constexpr (kTiling.wgmma) {
      const uint64_t queries = swizzled_descriptor(queries_of(0)) + token * (kTokenBytes / 16);
      warpgroup_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        wgmma_rs<kHeads>(dots, keys[step], queries + 2 * step, step > 0);
      warpgroup_commit();
    } else {
      multiply_by_warp(dots, keys, queries_of(token));
    }
  }

  /// Even lanes get the score of key g, and odd ones that of g + 8.
  template <int kStillRunning>
  static __forceinline__ float add_heads(Dots& dots, int token) {
    const float4* own = reinterpret_cast<const float4*>(weights_of(token)) + lane_index() % 4;
    float4 weights[kHeads / 16];
#pragma unroll
    for (int i = 0; i < kHeads / 16; ++i) weights[i] = own[4 * i];
    if constexpr (kTiling.wgmma) {
      warpgroup_wait<kStillRunning>();
      pin(dots);
    }
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      const auto [x, y, z, w] = weights[i / 8];
      const float four[] = {x, y, z, w};
      sums[i % 4] = fmaf(relu(dots[i]), four[i / 4 % 2 * 2 + i % 2], sums[i % 4]);
    }
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    const bool is_odd = lane_index() % 2 == 1;
    const float half =
        (is_odd ? lower : upper) + __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }

  static __forceinline__ void multiply_by_warp(float (&dots)[kHeads / 2],
                                               const uint32_t (&a)[kSteps][4], uint32_t queries) {
    const int lane = lane_index();
#pragma unroll
    for (float& dot : dots) dot = 0;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int group = 0; group < kHeads / 8; ++group) {
        uint32_t b[4];
        load_matrices(b, queries + swizzled_offset(8 * group + lane % 8, 2 * step + lane / 8));
        warp_mma<PortableE4M3>(dots + 4 * group, a[step], b);
        warp_mma<PortableE4M3>(dots + 4 * group, a[step + 1], b + 2);
      }
    }
  }

  /// It keeps a NaN, which fmaxf would hide.
  static float relu(float value) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
  }
};

}  // namespace sluice::device::indexer
