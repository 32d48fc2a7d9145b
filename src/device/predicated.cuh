#pragma once

// Predicated access to global memory. Written as an `if`, each would become a branch.

#include "device/integers.cuh"

namespace sluice::device {

#define SLUICE_STORE_IF(type, operands, ...)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], " operands \
               "; }" ::"r"(int{condition}),                                                  \
               "l"(address), __VA_ARGS__)

inline void store_if(bool condition, void* address, uint8_t value) {
  SLUICE_STORE_IF("b8", "%2", "h"(uint16_t{value}));
}
inline void store_if(bool condition, void* address, uint16_t first, uint16_t second) {
  SLUICE_STORE_IF("v2.b16", "{%2, %3}", "h"(first), "h"(second));
}
inline void store_if(bool condition, void* address, uint16_t value) {
  SLUICE_STORE_IF("b16", "%2", "h"(value));
}
inline void store_if(bool condition, void* address, uint32_t value) {
  SLUICE_STORE_IF("b32", "%2", "r"(value));
}
inline void store_if(bool condition, void* address, float value) {
  SLUICE_STORE_IF("f32", "%2", "f"(value));
}
inline void store_if(bool condition, void* address, float2 value) {
  SLUICE_STORE_IF("v2.f32", "{%2, %3}", "f"(value.x), "f"(value.y));
}
inline void store_if(bool condition, void* address, uint32_t first, uint32_t second) {
  SLUICE_STORE_IF("v2.b32", "{%2, %3}", "r"(first), "r"(second));
}
inline void store_if(bool condition, void* address, float2 first, float2 second) {
  SLUICE_STORE_IF("v4.f32", "{%2, %3, %4, %5}", "f"(first.x), "f"(first.y), "f"(second.x),
                  "f"(second.y));
}

#undef SLUICE_STORE_IF

#define SLUICE_LOAD_IF(type, constraint)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global." type " %0, [%2]; }" \
               : constraint(value)                                                       \
               : "r"(int{condition}), "l"(address))

/// Zero if the condition is false.
template <class Value>
Value load_if(bool condition, const Value* address) {
  Value value = 0;
  if constexpr (sizeof(Value) == 2) {
    SLUICE_LOAD_IF("b16", "+h");
  } else {
    SLUICE_LOAD_IF("f32", "+f");
  }
  return value;
}

#undef SLUICE_LOAD_IF

}  // namespace sluice::device
