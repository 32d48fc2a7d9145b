#pragma once

// A stable counting sort of slots by expert. Every block counts all slots, so that none waits for
// another and no workspace grows with the number of blocks.

#include "device/warp.cuh"
#include "ops/moe/kernels/arguments.cuh"

namespace sluice::device {

/// Three arrays in shared memory, with a place for each expert.
struct Buckets {
  int* rows;
  int* offsets;
  int* cursors;
  int experts;

  /// By one warp, or by a whole block. Slots from `first` on are those that it will place.
  template <int kThreads>
  __forceinline__ void count(const Slots& slots, int first, int thread) const {
    constexpr int kDepth = 8;
    const auto synchronize = [] { kThreads > kWarpSize ? __syncthreads() : __syncwarp(); };
    for (int expert = thread; expert < experts; expert += kThreads)
      rows[expert] = cursors[expert] = 0;
    synchronize();
#pragma unroll 1
    for (int slot = thread; slot < slots.count; slot += kDepth * kThreads) {
      int ids[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        ids[i] = slots.ids[min(slot + i * kThreads, slots.count - 1)];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int own = slot + i * kThreads;
        if (own < slots.count && has(ids[i])) atomicAdd((own < first ? cursors : rows) + ids[i], 1);
      }
    }
    synchronize();
  }

  /// By one warp. Each cursor ends where the expert's next slot belongs.
  __forceinline__ void add_up() const {
    const int share = divide_up(experts, kWarpSize);
    const int first = lane_index() * share;
    const int end = min(first + share, experts);
    int total = 0;
    for (int expert = first; expert < end; ++expert) total += rows[expert] += cursors[expert];
    int offset = inclusive_sum(total) - total;
    for (int expert = first; expert < end; offset += rows[expert++]) {
      cursors[expert] += offsets[expert] = offset;
    }
    __syncwarp();
  }

  /// By one warp. `places` may be null.
  __forceinline__ void place(const Slots& slots, int first, int end, uint32_t top_k, int* places,
                             int* sources, FaultRecord* status) const {
    const int lane = lane_index();
    const auto read = [&](int slot) { return slot < end ? slots.ids[slot] : Indices::kNone; };
    int next = read(first + lane);
#pragma unroll 1
    for (int slot = first + lane; slot - lane < end; slot += kWarpSize) {
      const int id = next;
      next = read(slot + kWarpSize);
      const uint32_t alike = __match_any_sync(kAllLanes, id);
      const int place = has(id) ? cursors[id] + __popc(alike & ((1u << lane) - 1)) : -1;
      __syncwarp();
      if (has(id)) {
        sources[place] = slot / top_k;
        if (alike >> lane == 1) cursors[id] = place + 1;
      } else if (id != Indices::kNone) {
        report(status, Fault::MatrixIndex);
      }
      if (places != nullptr && slot < end) places[slot] = place;
      __syncwarp();
    }
  }

  [[nodiscard]] bool has(int id) const { return static_cast<uint32_t>(id) < experts; }
};

/// For a GEMM with few slots. Only the first of the two GEMMs gathers tokens.
template <bool kGathers>
struct BucketedRoutes {
  static __forceinline__ Routes find(const GroupedArguments& arguments, uint32_t scratch) {
    Routes routes = arguments.routes;
    const Slots& slots = arguments.slots;
    const int experts = routes.groups;
    int* const words = shared_pointer<int>(scratch);
    const Buckets buckets{words, words + experts, words + 2 * experts, experts};
    int* const sources = words + 3 * experts;
    buckets.count<kWarpSize>(slots, 0, lane_index());
    buckets.add_up();
    if constexpr (kGathers) {
      buckets.place(slots, 0, slots.count, routes.top_k, blockIdx.x == 0 ? slots.places : nullptr,
                    sources, routes.status);
    }
    routes.indices = {};
    routes.rows = buckets.rows;
    routes.offsets = buckets.offsets;
    routes.scale_offsets = nullptr;
    routes.sources = kGathers ? sources : nullptr;
    return routes;
  }
};

/// For many slots. Each block places an equal share of them.
inline void bucket_slots(const BucketArguments& arguments) {
  __shared__ int rows[kMaxExperts], offsets[kMaxExperts], cursors[kMaxExperts];
  const Buckets buckets{rows, offsets, cursors, arguments.experts};
  const Slots& slots = arguments.slots;
  const int share = divide_up(slots.count, gridDim.x * kWarpSize) * kWarpSize;
  const int first = blockIdx.x * share;
  pdl_launch_and_wait();
  buckets.count<kBucketThreads>(slots, first, threadIdx.x);
  if (threadIdx.x >= kWarpSize) return;
  buckets.add_up();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < arguments.experts;
       expert += kWarpSize) {
    arguments.rows[expert] = rows[expert];
    arguments.offsets[expert] = offsets[expert];
  }
  buckets.place(slots, first, min(first + share, slots.count), arguments.top_k, slots.places,
                arguments.sources, arguments.status);
}

}  // namespace sluice::device
