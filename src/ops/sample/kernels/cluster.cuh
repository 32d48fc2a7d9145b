#pragma once

// The blocks that share a row: a cluster, or one block. All that they combine is an integer, so no
// result depends on how many they are.

#include "device/warp.cuh"
#include "ops/sample/kernels/arguments.cuh"

namespace sluice::device {

constexpr int kDigits = 256;

struct Maximum {
  static uint64_t over_warp(uint64_t value) {
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(value >> 32));
    const uint32_t low = value >> 32 == high ? value : 0;
    return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, low);
  }
};

struct Sum {
  static uint64_t over_warp(uint64_t value) {
    uint64_t sum = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += 24) {
      const uint32_t part = value >> shift & 0xFFFFFF;
      sum += uint64_t{__reduce_add_sync(kAllLanes, part)} << shift;
    }
    return sum;
  }
};

/// Where the n-th largest of the counted values lies.
struct Place {
  uint32_t digit;
  int rank;  ///< Among those with that digit, from 1.
};

/// Every thread of the cluster makes the same calls. A block sends its part to all the others, into
/// one of two mailboxes by turns: none can be more than one barrier ahead.
class Cluster {
 public:
  struct Shared {
    alignas(16) uint32_t counts_by_block[2][kMostBlocksPerRow][kDigits];
    uint32_t counts[kDigits];
    uint64_t by_block[2][kMostBlocksPerRow];
    uint64_t by_warp[kWarpSize];
    Place place;
  };

  /// Returns when all blocks have started.
  explicit Cluster(Shared& shared) : shared_(shared) {
    if (threadIdx.x < kDigits) shared_.counts[threadIdx.x] = 0;
    sync();
  }

  static int thread() { return blockIdx.x * kSampleThreads + threadIdx.x; }
  static int threads() { return gridDim.x * kSampleThreads; }

  /// Of all threads' values, in all of them.
  template <class Operation>
  uint64_t reduce(uint64_t value) {
    static_assert(kSampleThreads == kWarpSize * kWarpSize);
    uint64_t* mailbox = shared_.by_block[next_turn()];
    value = Operation::over_warp(value);
    if (lane_index() == 0) shared_.by_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      value = Operation::over_warp(shared_.by_warp[threadIdx.x]);
      if (threadIdx.x < gridDim.x) *in_block(threadIdx.x, mailbox + blockIdx.x) = value;
    }
    sync();
    return Operation::over_warp(lane_index() < gridDim.x ? mailbox[lane_index()] : 0);
  }

  void count(uint32_t digit, uint32_t times = 1) { atomicAdd(&shared_.counts[digit], times); }

  /// Finds the `rank`-th largest, from 1, of at least so many counted digits, and forgets them.
  template <bool kSavesRegisters = false>
  Place find(int rank) {
    auto& mailbox = shared_.counts_by_block[next_turn()];
    __syncthreads();
    if (threadIdx.x < kDigits) {
      const uint32_t count = shared_.counts[threadIdx.x];
      shared_.counts[threadIdx.x] = 0;
      for (int block = 0; block < gridDim.x; ++block) {
        *in_block(block, &mailbox[blockIdx.x][kDigits - 1 - threadIdx.x]) = count;
      }
    }
    sync();
    if (threadIdx.x < kWarpSize) kSavesRegisters ? scan_twice(mailbox, rank) : scan(mailbox, rank);
    __syncthreads();
    return shared_.place;
  }

  static void sync() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  template <class T>
  static T* in_block([[maybe_unused]] int block, T* own) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
#endif
    return own;
  }

 private:
  int next_turn() { return turn_ ^= 1; }

  /// By one warp. The counts run from the largest digit down.
  void scan(const uint32_t (&by_block)[kMostBlocksPerRow][kDigits], int rank) {
    constexpr int kEach = kDigits / kWarpSize;
    int counts[kEach] = {};
    for (int block = 0; block < gridDim.x; ++block) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) counts[i] += by_block[block][threadIdx.x * kEach + i];
    }
    int own = 0;
#pragma unroll
    for (const int count : counts) own += count;
    rank -= inclusive_sum(own) - own;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (rank > 0 && rank <= counts[i]) {
        shared_.place = {kDigits - 1 - (threadIdx.x * kEach + i), rank};
      }
      rank -= counts[i];
    }
  }

  /// The same with few registers: it finds the run of eight digits, and then the digit.
  void scan_twice(const uint32_t (&by_block)[kMostBlocksPerRow][kDigits], int rank) {
    constexpr int kEach = kDigits / kWarpSize;
    const auto first_to_reach = [&](int count) {
      const int through = inclusive_sum(count);
      const int lane = __popc(__ballot_sync(kAllLanes, through < rank));
      rank -= __shfl_sync(kAllLanes, through - count, lane);
      return lane;
    };
    int count = 0;
#pragma unroll 1
    for (int block = 0; block < gridDim.x; ++block) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) count += by_block[block][threadIdx.x * kEach + i];
    }
    const int run = first_to_reach(count) * kEach;
    count = 0;
#pragma unroll 1
    for (int block = 0; block < gridDim.x; ++block) {
      count += by_block[block][run + threadIdx.x % kEach];
    }
    const uint32_t index = run + first_to_reach(threadIdx.x < kEach ? count : 0);
    if (threadIdx.x == 0) shared_.place = {kDigits - 1 - index, rank};
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace sluice::device
