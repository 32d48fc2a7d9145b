#pragma once

// A kernel describes its dynamic shared memory with a struct, and reaches the members by their
// 32-bit addresses, which is what TMA, mbarriers and wgmma take.

#include "device/integers.cuh"

/// offsetof, which NVRTC lacks.
#ifdef __clang__
#define SLUICE_OFFSET(Struct, member) static_cast<int>(__builtin_offsetof(Struct, member))
#else
#define SLUICE_OFFSET(Struct, member) static_cast<int>(__INTADDR__(&((Struct*)0)->member))
#endif

/// The type of a member array that takes no room if its count is 0. The line makes it unique, since
/// empty members of one type may not share an address.
#define SLUICE_OPTIONAL(T, count) [[no_unique_address]] OptionalArray<T, (count), __LINE__>

namespace sluice::device {

template <class T, int kCount, int kLine>
struct OptionalArray {
  T items[kCount];
};
template <class T, int kLine>
struct OptionalArray<T, 0, kLine> {};

extern __shared__ __align__(1024) uint8_t shared_memory[];

inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
inline uint32_t shared_base() { return shared_address(shared_memory); }

template <class T>
T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace sluice::device
