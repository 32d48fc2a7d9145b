#pragma once

// A block is one warpgroup, and several share an SM, so that one's ReLUs hide another's MMAs. Keys
// go straight to registers, as the rows of A, and meet each of the block's tokens in turn, whose
// heads are the columns of B. K may come in any order, so a lane takes 16 consecutive bytes of a
// key, and the queries are permuted to match.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/indexer/kernels/arguments.cuh"

namespace sluice::device::indexer {

/// kHeads is a multiple of 16, up to which the heads are padded with zeros.
template <int kHeads, int kDim, bool kWgmma>
struct Scorer {
  static constexpr int kSteps = kDim > 64 ? 4 : 2;
  static constexpr int kTokenBytes = kHeads * kMostDim;
  static constexpr int kTilesAhead = 3;

  /// A lane's part of keys g and g + 8 of its warp's 16, and the scale of the one that it stores.
  struct Keys {
    uint4 codes[2][kSteps / 2];
    float scale;
  };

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
  [[nodiscard]] uint32_t weights_base() const {
    return shared_base() + arguments.window * kTokenBytes;
  }

  __forceinline__ void score_share(const attention::Sequence& sequence, int token,
                                   int tokens) const {
    const int longest = arguments.length_of(sequence, token + tokens - 1);
    const int each =
        max(divide_up(divide_up(longest, kTileKeys), gridDim.y), kLeastTiles) * kTileKeys;
    const int begin = blockIdx.y * each;
    const int end = min(begin + each, longest);
    if (begin >= end) return;
    const int warp_key = threadIdx.x / kWarpSize * 16;
    const int own_key = warp_key + lane_index() / 4 + lane_index() % 2 * 8;
    Keys next = load_keys(sequence.origin, begin + warp_key, end);
#pragma unroll
    for (int ahead = 1; ahead < kTilesAhead; ++ahead)
      ask_l2(sequence.origin, begin + ahead * kTileKeys + warp_key, end);
    stage_queries(token, tokens);
#pragma unroll 1
    for (int first = begin; first < end; first += kTileKeys) {
      uint32_t a[kSteps][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4& codes = next.codes[half][step / 2];
          a[step][half] = step % 2 == 0 ? codes.x : codes.z;
          a[step][2 + half] = step % 2 == 0 ? codes.y : codes.w;
        }
        pin(a[step]);
      }
      const float scale = next.scale;
      next = load_keys(sequence.origin, first + kTileKeys + warp_key, end);
      ask_l2(sequence.origin, first + kTilesAhead * kTileKeys + warp_key, end);
      const int key = first + own_key;
      float* score = arguments.scores + token * arguments.score_stride + key;
      // Token i sees the key if i is at least this.
      const int first_to_see = lane_index() % 4 < 2 ? key - (longest - tokens) : tokens;
#pragma unroll 1
      for (int i = 0; i < tokens; ++i, score += arguments.score_stride) {
        const float sum = score_tile(a, i);
        if (i >= first_to_see) *score = sum * scale;
      }
    }
  }

  /// Keys from `end` on, and those of a bad page, are zeros.
  [[nodiscard]] __forceinline__ Keys load_keys(int sequence, int first, int end) const {
    const int lane = lane_index();
    Keys keys{};
    uint32_t pages[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      pages[half] = arguments.page_of(sequence, min(first + lane / 4 + 8 * half, end - 1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first + lane / 4 + 8 * half;
      if (key >= end) continue;
      if (pages[half] >= arguments.pages) {
        report(arguments.status, Fault::PageId);
        continue;
      }
      const int place = arguments.place_of(key);
      const auto* row = reinterpret_cast<const uint4*>(arguments.keys.at(pages[half], place, 0));
#pragma unroll
      for (int part = 0; part < kSteps / 2; ++part) {
        if (4 * part + lane % 4 < kDim / 16) keys.codes[half][part] = row[4 * part + lane % 4];
      }
      if (half == lane % 2)
        keys.scale = *reinterpret_cast<const float*>(arguments.scales.at(pages[half], place, 0));
    }
    return keys;
  }

  void ask_l2(int sequence, int first, int end) const {
    const int key = first + lane_index() % 16;
    if (key >= end) return;
    const uint32_t page = arguments.page_of(sequence, key);
    if (page >= arguments.pages) return;
    const int place = arguments.place_of(key);
    prefetch_to_l2(lane_index() < 16 ? arguments.keys.at(page, place, 0)
                                     : arguments.scales.at(page, place, 0));
  }

  /// A lane's weights are consecutive: those of columns 2t and 2t + 1 of each 8.
  __forceinline__ void stage_queries(int token, int tokens) const {
    __syncthreads();
    const int column = threadIdx.x % 8;
#pragma unroll 4
    for (int row = threadIdx.x / 8; row < tokens * kHeads; row += kThreads / 8) {
      const int head = row % kHeads;
      const int64_t own = token + row / kHeads;
      const bool exists = head < arguments.heads;
      uint4 codes{};
      if (exists && column < kDim / 16)
        codes = reinterpret_cast<const uint4*>(arguments.queries.at(0, own, head))[column];
      const float weight = exists ? arguments.weights[own * arguments.weight_stride + head] : 0;
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *shared_pointer<uint32_t>(shared_base() + swizzled_offset(row, column / 4 * 4 + i) +
                                  column % 4 * 4) = words[i];
      }
      const int place = head / 16 * 16 + head / 2 % 4 * 4 + head / 8 % 2 * 2 + head % 2;
      if (column == 0) shared_pointer<float>(weights_base())[row - head + place] = weight;
    }
    fence_proxy_async();
    __syncthreads();
  }

  /// Even lanes get the score of key g, and odd ones that of g + 8.
  [[nodiscard]] __forceinline__ float score_tile(const uint32_t (&a)[kSteps][4], int token) const {
    const int lane = lane_index();
    const uint32_t queries = shared_base() + token * kTokenBytes;
    float dots[kHeads / 2];
    if constexpr (kWgmma) {
      warpgroup_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        wgmma_rs<kHeads>(dots, a[step], swizzled_descriptor(queries) + 2 * step, step > 0);
      warpgroup_commit();
    } else {
      multiply_by_warp(dots, a, queries);
    }
    float4 weights[kHeads / 16];
#pragma unroll
    for (int i = 0; i < kHeads / 16; ++i)
      weights[i] = shared_pointer<float4>(weights_base())[(token * kHeads + 16 * i) / 4 + lane % 4];
    if constexpr (kWgmma) {
      warpgroup_wait<0>();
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
    const bool is_odd = lane % 2 == 1;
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
