#pragma once

// A row's few largest logits, sorted, in the shared memory of every block of its cluster.

#include "ops/sample/kernels/row.cuh"

namespace sluice::device {

struct Shortlist {
  static constexpr int kCapacity = 512;

  /// Where a thread's entry stands. A thread with none is behind all.
  struct Standing {
    int larger = kCapacity;
    uint64_t mass_above = 0;
  };

  /// Once the cluster has synchronised since the last sort, and a barrier before any offer.
  void clear() {
    if (block_thread() == 0) own_size = 0;
  }

  void offer(const Values& values, int first, float bound) {
    if (!(largest_of(values) >= bound)) return;
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      if (!(values[i] >= bound)) continue;
      const int place = atomicAdd(&own_size, 1);
      if (place < kCapacity) own[place] = key_of({values[i], first + i});
    }
  }

  /// Once the cluster has synchronised since the offers; it must again before a block exits. Gives
  /// their number, and sorts nothing if that is past the capacity.
  template <class Weigh>
  int sort(Weigh weigh, Standing& standing) {
    const int lane = block_thread() % kWarpSize;
    const int end = inclusive_sum(lane < gridDim.x ? *Cluster::in_block(lane, &own_size) : 0);
    const int size = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    if (size > kCapacity) return size;

    const int entry = block_thread();
    int block = 0;
    int start = 0;
#pragma unroll
    for (int earlier = 0; earlier < kMostBlocksPerRow - 1; ++earlier) {
      const int its_end = __shfl_sync(kAllLanes, end, earlier);
      if (entry >= its_end) block = earlier + 1, start = its_end;
    }
    if (entry < size) {
      const uint64_t key = *Cluster::in_block(block, &own[entry - start]);
      unsorted[entry] = {key, weigh(from_key(key).value)};
    }
    __syncthreads();
    if (entry < size) standing = place(unsorted[entry], size);
    __syncthreads();
    return size;
  }

  struct alignas(16) Entry {
    uint64_t key;
    uint64_t weight;
  };

  Entry unsorted[kCapacity];
  uint64_t own[kCapacity];  ///< This block's part, which the others read.
  uint64_t sorted[kCapacity];
  uint64_t mass_through[kCapacity];  ///< Of the entries that are no smaller.
  int own_size;

 private:
  /// So few entries are sorted soonest by comparing each with all.
  Standing place(Entry entry, int size) {
    Standing standing{0, 0};
    int position = 0;
    int ties = 0;
#pragma unroll 4
    for (int i = 0; i < size; ++i) {
      const Entry other = unsorted[i];
      const bool is_larger = other.key >> 32 > entry.key >> 32;
      position += other.key > entry.key;
      ties += other.key >> 32 == entry.key >> 32;
      standing.larger += is_larger;
      standing.mass_above += is_larger ? other.weight : 0;
    }
    sorted[position] = entry.key;
    mass_through[position] = standing.mass_above + ties * entry.weight;
    return standing;
  }
};

}  // namespace sluice::device
