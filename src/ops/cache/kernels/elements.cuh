#pragma once

// The cache write's work on single values, free of any layout of threads.

#include "ops/cache/kernels/arguments.cuh"
#include "ops/quantize/kernels/rounding.cuh"

namespace sluice::device::cache {

/// RoPE's cosine and sine for one pair.
struct Angle {
  float cos = 1;
  float sin = 0;

  /// For a position that can_rotate().
  static Angle of(const WriteArguments& arguments, Pairing pairing, int position, int pair) {
    const auto entry = [&](int column) {
      const int64_t index = position * arguments.cos_sin_stride + column;
      return float_from_bits(load_float_bits(arguments.cos_sin, arguments.cos_sin_type, index),
                             arguments.cos_sin_type);
    };
    return {entry(pair), entry(pairing.rotary_dim / 2 + pair)};
  }

  void rotate(float& first, float& second) const {
    const float rotated = fmaf(first, cos, -second * sin);
    second = fmaf(first, sin, second * cos);
    first = rotated;
  }
};

/// A head of a slot that is_in_cache().
inline uint8_t* slot_address(const WriteArguments& arguments, const Heads& cache, uint32_t slot,
                             int head) {
  return cache.at(slot / arguments.page_size, slot % arguments.page_size, head);
}

template <class Element, int kCount>
struct alignas(kCount * sizeof(typename Element::Storage)) Values {
  typename Element::Storage bits[kCount];
};

/// Rounds kCount consecutive values once, and stores them at that index of a head.
template <class Element, int kCount>
void store_values(uint8_t* head, int index, const float* values, float factor) {
  Values<Element, kCount> stored;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (sizeof(stored.bits[0]) == 1) {
      stored.bits[i] = e4m3_pair(values[i] * factor, 0);
    } else {
      stored.bits[i] = Element::from_float(values[i] * factor);
    }
  }
  *reinterpret_cast<Values<Element, kCount>*>(head + index * sizeof(stored.bits[0])) = stored;
}

}  // namespace sluice::device::cache
