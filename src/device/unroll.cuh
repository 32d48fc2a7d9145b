#pragma once

/// For a long body, which would otherwise be left as a call.
#define SLUICE_INLINE __attribute__((always_inline))

namespace sluice::device {

template <int kValue>
struct Index {
  constexpr operator int() const { return kValue; }
};

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
/// std::conditional_t, which NVRTC lacks.
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

/// body(0) to body(kCount - 1). `#pragma unroll` gives up on long bodies, and register arrays
/// then move to local memory.
template <int kCount, int kFirst = 0, class Body>
__forceinline__ void unroll(const Body& body) {
  if constexpr (kFirst < kCount) {
    body(Index<kFirst>{});
    unroll<kCount, kFirst + 1>(body);
  }
}

}  // namespace sluice::device
