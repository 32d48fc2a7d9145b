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
  uint32_t bins[kPasses][kBins];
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
    uint32_t* bins = storage.bins[pass];
#pragma unroll
    for (int i = 0; has_keys && i < kWarpSize; ++i) {
      const uint32_t offset = keys[i] - lowest;
      if (pass == 0 || offset < uint64_t{1} << 32 - 11 * pass)
        atomicAdd(bins + (offset >> shift), 1);
    }
    __syncthreads();
    const int low = kBins - 2 - 2 * threadIdx.x;
    const auto [in_low, in_high] = *reinterpret_cast<const int2*>(bins + low);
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

/// Lists the places of the chosen keys, in order.
__forceinline__ void list_chosen(Storage& storage, const uint32_t (&keys)[kWarpSize], bool has_keys,
                                 Threshold threshold) {
  // The votes transpose the warp's keys, so that a thread has a bit for each of 32 in a row.
  uint32_t above = 0, equal = 0;
  const auto vote = [&](uint32_t& bits, const auto& test) {
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const uint32_t votes = __ballot_sync(kAllLanes, test(keys[i]));
      if (lane_index() == i) bits = votes;
    }
  };
  if (has_keys) vote(above, [&](uint32_t key) { return key > threshold.key; });
  if (has_keys && threshold.ties > 0)
    vote(equal, [&](uint32_t key) { return key == threshold.key; });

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

inline void select(const Arguments& arguments) {
  __shared__ __align__(8) Storage storage;
  for (int i = threadIdx.x; i < kPasses * kBins; i += kThreads)
    storage.bins[i / kBins][i % kBins] = 0;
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
  const int own = threadIdx.x / kWarpSize * kWarpSize * kWarpSize + lane_index();
  uint32_t keys[kWarpSize];
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i)
    keys[i] = own + i * kWarpSize < count ? __float_as_uint(scores[own + i * kWarpSize]) : 0;
  // Only one block fits an SM, so each fetches for one of the next round, guessing a like length.
  if (row + arguments.resident_blocks < arguments.rows && threadIdx.x * kWarpSize < count)
    prefetch_to_l2(scores + arguments.resident_blocks * arguments.input.stride +
                   threadIdx.x * kWarpSize);
  __syncthreads();
  // 0 is below every score. The addition in ordered() makes every NaN the largest.
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i)
    keys[i] = own + i * kWarpSize < count ? ordered(__uint_as_float(keys[i])) : 0;
  const bool has_keys = own - lane_index() < count;
  list_chosen(storage, keys, has_keys,
              count > k ? find_threshold(storage, keys, has_keys, k) : Threshold{});

  for (int i = threadIdx.x; i < k; i += kThreads) {
    const int place = i < count ? storage.chosen[i] : -1;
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
