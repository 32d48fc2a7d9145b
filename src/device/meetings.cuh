#pragma once

// Meetings of warps, and of blocks.

#include "device/warp.cuh"

namespace sluice::device {

/// Barriers 1 to 15 of a block, at which kThreads threads meet.
template <int kThreads>
void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
void arrive_without_waiting(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

/// True if any of them gave true.
template <int kThreads>
bool sync_and_vote(int barrier, bool flag) {
  uint32_t any = flag;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(barrier), "n"(kThreads)
      : "memory");
  return any;
}

// Counters of the whole grid. These three order nothing, and no result is waited for until it is
// used.

/// The counter is back at zero once `count` threads have.
inline void count_in(uint32_t* counter, uint32_t count) {
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(count - 1));
}

inline uint32_t add_unordered(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount));
  return before;
}

inline uint32_t poll(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter));
  return value;
}

/// True for the last of `count` threads of the grid, which sees what the others wrote before. The
/// counter goes back to zero.
inline bool arrives_last(uint32_t* counter, uint32_t count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

}  // namespace sluice::device
