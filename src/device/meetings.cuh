#pragma once

// Counters of the whole grid. Only arrives_last() orders memory, and no result is waited for until
// it is used.

#include "device/integers.cuh"

namespace sluice::device {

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
