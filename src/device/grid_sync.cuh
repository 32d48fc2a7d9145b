#pragma once

// How blocks of a grid signal each other. Of the counters only arrives_last() and those that say
// so order memory, and no other result is waited for until it is used.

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

/// Both show this thread what was written before the additions that they have seen.
inline uint32_t add_in_order(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}
inline uint32_t poll_in_order(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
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

/// Flag-in-data: floats pass with no fence, because each shows that it has come. None is written
/// with all bits zero, and its reader leaves zeros behind.
inline float flagged(float value) { return value == 0 ? -0.0f : value; }

inline void send(float4* place, float4 values) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place),
               "f"(flagged(values.x)), "f"(flagged(values.y)), "f"(flagged(values.z)),
               "f"(flagged(values.w))
               : "memory");
}

inline void send(float2* place, float2 values) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(place), "f"(flagged(values.x)),
               "f"(flagged(values.y))
               : "memory");
}

/// Without the condition they leave the values as they are.
inline void poll_if(bool condition, const float4* place, float4& values) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, "
      "[%4]; }"
      : "+f"(values.x), "+f"(values.y), "+f"(values.z), "+f"(values.w)
      : "l"(place), "r"(int{condition}));
}

inline void poll_if(bool condition, const float2* place, float2& values) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2]; }"
      : "+f"(values.x), "+f"(values.y)
      : "l"(place), "r"(int{condition}));
}

/// Zero unless all have come.
inline uint32_t least_bits(float2 values) {
  return min(__float_as_uint(values.x), __float_as_uint(values.y));
}
inline uint32_t least_bits(float4 values) {
  return min(least_bits(float2{values.x, values.y}), least_bits(float2{values.z, values.w}));
}

}  // namespace sluice::device
