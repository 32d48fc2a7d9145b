#pragma once

// A row of logits, as a cluster reads it. A thread has the same fragments in every pass.

#include "ops/sample/kernels/sample.cuh"

namespace sluice::device {

using Values = float[kFragmentSize];

/// With all bits set, which is NaN, past the end of the row. 16-bit elements fill half the words.
template <int kBits>
Fragment<32> load_fragment(const void* row, int first, int size) {
  const auto* bytes = static_cast<const uint8_t*>(row) + first * (kBits / 8);
  Fragment<32> fragment = {};
  if (reinterpret_cast<uint64_t>(row) % 16 == 0 && first + kFragmentSize <= size) {
    const auto whole = *reinterpret_cast<const Fragment<kBits>*>(bytes);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) fragment.words[i] = whole.words[i];
    return fragment;
  }
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    uint32_t bits = 0xFFFFFFFF >> (32 - kBits);
    if (first + i < size) {
      bits = kBits == 32 ? reinterpret_cast<const uint32_t*>(bytes)[i]
                         : reinterpret_cast<const uint16_t*>(bytes)[i];
    }
    fragment.words[i * kBits / 32] |= bits << i * kBits % 32;
  }
  return fragment;
}

/// threadIdx.x, read anew. The compiler would otherwise work out all that follows from it before
/// the outermost loop, and spill that.
inline int block_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}
inline int cluster_thread() { return blockIdx.x * kSampleThreads + block_thread(); }

/// Into L2, by the whole cluster.
inline void prefetch_row(const void* row, int bytes) {
#pragma unroll 1
  for (int at = cluster_thread() * 128; at < bytes; at += Cluster::threads() * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint8_t*>(row) + at));
  }
}

inline float largest_of(const Values& values) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < kFragmentSize; ++i) largest = fmaxf(largest, values[i]);
  return largest;
}

inline void offer_all(Best& best, const Values& values, int first) {
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) best.offer(values[i], first + i);
}

/// Keys order by value, and then put the first token highest.
inline uint64_t key_of(Best best) {
  return uint64_t{ordered(best.value)} << 32 | ~static_cast<uint32_t>(best.token);
}
inline Best from_key(uint64_t key) { return {from_ordered(key >> 32), static_cast<int>(~key)}; }

/// So many of a logit's f32 bits, in whole digits, tell it from any other.
template <class Logit>
constexpr int kKeyBitsOf = 32;
template <>
inline constexpr int kKeyBitsOf<BF16> = 16;
template <>
inline constexpr int kKeyBitsOf<F16> = 24;

/// The caller's logits, or their edited copy in f32.
template <class Logit>
struct Row {
  using Storage = typename Logit::Storage;
  static constexpr int kBits = 8 * sizeof(Storage);

  const void* data;
  int size;
  bool is_edited;

  [[nodiscard]] int key_bits() const { return is_edited ? 32 : kKeyBitsOf<Logit>; }

  [[nodiscard]] float at(int token) const {
    return is_edited ? static_cast<const float*>(data)[token]
                     : Logit::to_float(static_cast<const Storage*>(data)[token]);
  }

  [[nodiscard]] Fragment<32> load(int first) const {
    return is_f32() ? load_fragment<32>(data, first, size)
                    : load_fragment<kBits>(data, first, size);
  }

  void widen(const Fragment<32>& fragment, Values& values) const {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      values[i] = is_f32() ? __uint_as_float(fragment.words[i])
                           : Logit::to_float(fragment.words[i / 2] >> i % 2 * 16);
    }
  }

  /// Calls `visit(values, first token)` for this thread's fragments, in order, with the next one's
  /// load in flight.
  template <class Visitor>
  __forceinline__ void for_each(Visitor visit) const {
    const int stride = Cluster::threads() * kFragmentSize;
    Fragment<32> next = {};
#pragma unroll 1
    for (int first = cluster_thread() * kFragmentSize - stride; first < size; first += stride) {
      Values values;
      widen(next, values);
      if (first + stride < size) next = load(first + stride);
      if (first >= 0) visit(values, first);
    }
  }

  /// The same with no load ahead, for a visitor whose arithmetic needs the registers.
  template <class Visitor>
  __forceinline__ void for_each_in_turn(Visitor visit) const {
#pragma unroll 1
    for (int first = cluster_thread() * kFragmentSize; first < size;
         first += Cluster::threads() * kFragmentSize) {
      Values values;
      widen(load(first), values);
      visit(values, first);
    }
  }

  /// Of this thread's fragments.
  [[nodiscard]] Best own_largest() const {
    Best best{minus_infinity(), 0};
    for_each([&](const Values& values, int first) { offer_all(best, values, first); });
    return best;
  }

 private:
  [[nodiscard]] bool is_f32() const { return kBits == 32 || is_edited; }
};

}  // namespace sluice::device
