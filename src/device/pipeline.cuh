#pragma once

// The mbarrier pipeline: a circle of stages in shared memory, each with a buffer and two barriers.
// Every warp keeps its own position in it.
//
//   producer:  wait_until_empty()  ->  write buffer()  ->  push(), or TMA completes full()
//   consumer:  wait_until_full()   ->  read buffer()   ->  pop(), or release() and advance()

#include "device/sync.cuh"
#include "device/unroll.cuh"

namespace sluice::device {

template <int kStages>
struct PipelineBarriers {
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

/// How a warp finds its barriers. Each saves registers over the one before, and costs arithmetic.
enum class Addressing {
  Direct,   ///< From a stage and a parity.
  Chained,  ///< The same, but an empty barrier from its full one.
  Counted,  ///< From one count, for a warp that takes part in several pipelines.
};

/// Where a pipeline lies in a kernel's shared storage, in bytes.
struct PipelineLayout {
  int stages;
  int buffers;
  int pitch;     ///< From one buffer to the next.
  int barriers;  ///< Its PipelineBarriers.
  Addressing addressing = Addressing::Counted;
};

template <PipelineLayout kLayout>
struct Pipeline {
  static constexpr int kStages = kLayout.stages;
  static constexpr bool kCounts = kLayout.addressing == Addressing::Counted;

  uint32_t base;  ///< The address of the shared storage.
  Choose<kCounts, uint32_t, int> index = 0;
  uint32_t phase = 0;  ///< Stays 0 if it counts.

  static Pipeline start() { return {shared_base()}; }

  /// By one thread.
  void init(int producer_arrivals, int consumer_warps) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      barrier(stage).init(producer_arrivals);
      barrier(kStages + stage).init(consumer_warps);
    }
  }
  /// The same by a whole warp, a barrier to a lane.
  void init_by_warp(int producer_arrivals, int consumer_warps) const {
    const int lane = lane_index();
    if (lane < 2 * kStages) barrier(lane).init(lane < kStages ? producer_arrivals : consumer_warps);
  }

  [[nodiscard]] auto stage() const { return kCounts ? index % kStages : index; }
  [[nodiscard]] uint32_t parity() const { return (kCounts ? index / kStages % 2 : 0) ^ phase; }
  [[nodiscard]] uint32_t buffer() const { return base + kLayout.buffers + stage() * kLayout.pitch; }
  [[nodiscard]] Barrier full() const { return barrier(stage()); }
  [[nodiscard]] Barrier empty() const {
    if (kLayout.addressing == Addressing::Direct) return barrier(kStages + stage());
    return {full().address + kStages * Barrier::kBytes};
  }

  void wait_until_full() const { full().wait(parity()); }
  /// Passes at once on the first round.
  void wait_until_empty() const { empty().wait(parity() ^ 1); }

  void advance() {
    if constexpr (kCounts) {
      ++index;
    } else if (++index == kStages) {
      index = 0;
      phase ^= 1;
    }
  }

  // The rest is called by whole warps. Every lane arrives in push(), and only one in the others.
  void push() {
    __syncwarp();
    full().arrive();
    advance();
  }
  void push_once() { hand_over(full()); }
  void pop() { hand_over(empty()); }
  void release(bool condition = true) const {
    __syncwarp();
    empty().arrive_if(condition && lane_index() == 0);
  }

 private:
  void hand_over(Barrier barrier) {
    __syncwarp();
    barrier.arrive_if(lane_index() == 0);
    advance();
  }
  [[nodiscard]] Barrier barrier(auto at) const {
    return {base + kLayout.barriers + at * Barrier::kBytes};
  }
};

}  // namespace sluice::device
