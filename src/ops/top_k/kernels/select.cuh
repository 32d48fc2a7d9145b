#pragma once

// A radix select of one chunk of one row, held in registers. A longer row takes more rounds, each
// over what the chunks of the round before kept. All keep their order, so ties go to the earliest.

#include "device/copy.cuh"
#include "device/floats.cuh"
#include "device/warp.cuh"
#include "ops/top_k/kernels/arguments.cuh"

namespace sluice::device::top_k {

constexpr int kPasses = 3;
constexpr int kBins = 2 * kThreads;

/// Chosen are the keys above `key`, and the first `ties` that equal it.
struct Threshold {
  uint32_t key;
  int ties;
};

struct Storage {
  /// With room for a bin past the last, which counts the keys that are already decided.
  uint32_t bins[kPasses][kBins + 2];
  uint16_t chosen[kMostK];
  int warp_totals[kThreads / kWarpSize];
  /// Where the last key to be chosen lies, how many its bin has, and how many of those are wanted.
  uint32_t bin;
  int in_bin;
  int wanted;
};

/// The sum over the threads before this one. A barrier must come between two calls.
inline int exclusive_block_sum(Storage& storage, int value) {
  const int warp = threadIdx.x / kWarpSize;
  const int inclusive = inclusive_sum(value);
  if (lane_index() == kWarpSize - 1) storage.warp_totals[warp] = inclusive;
  __syncthreads();
  const int earlier = lane_index() < warp ? storage.warp_totals[lane_index()] : 0;
  return __reduce_add_sync(kAllLanes, earlier) + inclusive - value;
}

/// For more than k keys. Each pass counts 11 more bits of those that are still undecided.
__forceinline__ Threshold find_threshold(Storage& storage, const uint32_t (&keys)[kWarpSize],
                                         bool has_keys, int wanted) {
  uint32_t lowest = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    const uint32_t count = pass == kPasses - 1 ? kBins / 2 : kBins;
    uint32_t* bins = storage.bins[pass];
#pragma unroll
    for (int i = 0; has_keys && i < kWarpSize; ++i)
      atomicAdd(bins + min(keys[i] - lowest >> shift, count), 1);
    __syncthreads();
    const int low = kBins - 2 - 2 * threadIdx.x;
    const auto [in_low, in_high] =
        low < count ? *reinterpret_cast<const int2*>(bins + low) : int2{};
    const int left = wanted - exclusive_block_sum(storage, in_low + in_high);
    if (left > 0 && left <= in_low + in_high) {
      const bool is_high = left <= in_high;
      storage.bin = low + is_high;
      storage.in_bin = is_high ? in_high : in_low;
      storage.wanted = is_high ? left : left - in_high;
    }
    __syncthreads();
    lowest += storage.bin << shift;
    wanted = storage.wanted;
    if (wanted == storage.in_bin) return {lowest - 1, 0};
  }
  return {lowest, wanted};
}

/// Bit i of lane j becomes bit j of lane i. A thread then has the bits of 32 consecutive keys.
inline uint32_t transpose_bits(uint32_t bits) {
  uint32_t low = 0x0000FFFF;
#pragma unroll
  for (int size = kWarpSize / 2; size > 0; size /= 2, low ^= low << size) {
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, bits, size);
    bits = (lane_index() & size) == 0 ? (bits & low) | (theirs & low) << size
                                      : (bits & ~low) | (theirs & ~low) >> size;
  }
  return bits;
}

/// Lists the places of the chosen keys, in order.
__forceinline__ void list_chosen(Storage& storage, const uint32_t (&keys)[kWarpSize], bool has_keys,
                                 Threshold threshold) {
  const auto mark = [&](const auto& test) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (test(keys[i])) bits |= 1U << i;
    }
    return transpose_bits(bits);
  };
  uint32_t above = 0, equal = 0;
  if (has_keys) above = mark([&](uint32_t key) { return key > threshold.key; });
  if (has_keys && threshold.ties > 0)
    equal = mark([&](uint32_t key) { return key == threshold.key; });

  constexpr int kTie = 2 * kMostK;  // Both counts share one sum.
  const int before = exclusive_block_sum(storage, __popc(above) + __popc(equal) * kTie);
  for (int ties = threshold.ties - before / kTie; ties > 0 && equal != 0; --ties) {
    above |= equal & -equal;
    equal &= equal - 1;
  }
  for (int place = before % kTie + min(before / kTie, threshold.ties); above != 0;
       above &= above - 1)
    storage.chosen[place++] = threadIdx.x * kWarpSize + __ffs(above) - 1;
  __syncthreads();
}

/// For more than k scores. Unless `ahead` is 0, it asks L2 for those so much further on.
__forceinline__ void choose(Storage& storage, const float* scores, int count, int k,
                            int64_t ahead) {
  const int first = warp_index() * kWarpSize * kWarpSize;
  const int own = divide_up(count - first - lane_index(), kWarpSize);
  // Padding loses every tie, as it comes last.
  float values[kWarpSize];
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i)
    values[i] = i < own ? scores[first + i * kWarpSize + lane_index()] : minus_infinity();
  if (ahead != 0 && threadIdx.x * kWarpSize < count)
    prefetch_to_l2(scores + ahead + threadIdx.x * kWarpSize);
  __syncthreads();
  // The addition in ordered() makes every NaN the largest.
  uint32_t keys[kWarpSize];
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) keys[i] = ordered(values[i]);
  list_chosen(storage, keys, first < count, find_threshold(storage, keys, first < count, k));
}

inline void select(const Arguments& arguments) {
  __shared__ __align__(8) Storage storage;
  for (auto& bins : storage.bins) reinterpret_cast<uint2*>(bins)[threadIdx.x] = {};
  pdl_launch_and_wait();
  const int row = blockIdx.x;
  const int k = arguments.k;
  int length = arguments.length_of(row);
  for (int round = 0; round < arguments.round; ++round) {
    if (length <= kChunk) return;
    length = survivors(length, k);
  }
  const int first = blockIdx.y * kChunk;
  const int count = min(length - first, kChunk);
  if (count <= 0 && first > 0) return;

  const int64_t start = row * arguments.input.stride + first;
  const float* scores = arguments.input.scores + start;
  // Only one block fits an SM, so each fetches for one of the next round, guessing a like length.
  const bool has_successor = row + arguments.resident_blocks < arguments.rows;
  if (count > k)
    choose(storage, scores, count, k,
           has_successor ? arguments.resident_blocks * arguments.input.stride : 0);

  for (int i = threadIdx.x; i < k; i += kThreads) {
    const int place = count > k ? storage.chosen[i] : i < count ? i : -1;
    const int* positions = arguments.input.positions;
    const int position = place < 0              ? -1
                         : positions != nullptr ? positions[start + place]
                                                : first + place;
    if (length <= kChunk) {
      arguments.output[row * arguments.output_stride + i] =
          place < 0 ? -1 : arguments.result(row, position);
    } else if (place >= 0) {
      const int64_t at = row * arguments.kept.stride + blockIdx.y * k + i;
      arguments.kept.scores[at] = scores[place];
      arguments.kept.positions[at] = position;
    }
  }
}

}  // namespace sluice::device::top_k
