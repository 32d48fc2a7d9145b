#pragma once

#include "ops/quantize/kernels/arguments.cuh"
#include "ops/quantize/kernels/rounding.cuh"
#include "weights/stored/kernels/fragments.cuh"

namespace sluice::device {

/// A thread's values, as they were loaded. What lies outside the matrix is zero, and never stored.
/// Magnitudes are the bits of an f32, which order as the numbers do, with infinity and NaN on top.
template <class Input>
class Run {
 public:
  Run() = default;

  Run(const QuantizeArguments& arguments, int row, int k)
      : Run(arguments, row, k, arguments.input + row * arguments.input_pitch) {}

  /// From the row at `start`, of a matrix with the input's shape and alignment.
  Run(const QuantizeArguments& arguments, int row, int k, const uint8_t* start) : row_(row), k_(k) {
    count_ = row < arguments.rows ? min(arguments.k - k, kRun) : 0;
    const auto* source = reinterpret_cast<const Storage*>(start) + k;
    if (is_whole(arguments)) {
      fragments_[0] = reinterpret_cast<const Fragment<kBits>*>(source)[0];
      fragments_[1] = reinterpret_cast<const Fragment<kBits>*>(source)[1];
    } else if (exists()) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t bits = i < count_ ? bits_of(source[i]) : 0;
        word_of(i) |= bits << i * kBits % 32;
      }
    }
  }

  [[nodiscard]] bool exists() const { return count_ > 0; }
  [[nodiscard]] int row() const { return row_; }
  [[nodiscard]] uint32_t k() const { return k_; }
  [[nodiscard]] float value(int i) const {
    return widen(fragments_[i / kFragmentSize].at(i % kFragmentSize));
  }

  /// Replaces each value i with `compute(i)`, rounded to the type.
  template <class Compute>
  void assign(Compute compute) {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const auto pair = Input::pair(compute(i), compute(i + 1));
      memcpy(&word_of(i), &pair, sizeof(pair));
    }
    if (count_ == kRun) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      constexpr uint32_t kElement = 0xFFFFFFFF >> (32 - kBits);
      if (i >= count_) word_of(i) &= ~(kElement << i * kBits % 32);
    }
  }

  /// Stores the values as they are, in the row at `start`.
  void write(const QuantizeArguments& arguments, uint8_t* start) const {
    auto* target = reinterpret_cast<Storage*>(start) + k_;
    if (is_whole(arguments)) {
      reinterpret_cast<Fragment<kBits>*>(target)[0] = fragments_[0];
      reinterpret_cast<Fragment<kBits>*>(target)[1] = fragments_[1];
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t bits = fragments_[i / kFragmentSize].at(i % kFragmentSize);
      Storage element;
      memcpy(&element, &bits, sizeof(element));
      if (i < count_) target[i] = element;
    }
  }

  [[nodiscard]] uint32_t largest() const {
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kRun * kBits / 32; ++i) {
      const uint32_t word = fragments_[i / (kBits / 4)].words[i % (kBits / 4)];
      most = kBits == 32 ? max(most, word & 0x7FFFFFFF) : __vmaxu2(most, word & 0x7FFF7FFF);
    }
    return kBits == 32 ? most : __float_as_uint(widen(max(most & 0xFFFF, most >> 16)));
  }

  [[nodiscard]] uint32_t largest_finite() const {
    if (const uint32_t most = largest(); most < kInfinityBits) return most;
    float most = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) most = fmaxf(most, isfinite(value(i)) ? fabsf(value(i)) : 0);
    return __float_as_uint(most);
  }

  /// Divides by `step`, and rounds to FP8 or FP4.
  template <int kCodeBits>
  [[nodiscard]] __forceinline__ Fragment<2 * kCodeBits> codes(float step) const {
    constexpr bool kIsFp8 = kCodeBits == 8;
    float quotients[kRun];
    const uint32_t most = largest();
    // Zeros, whose step may be tiny, are common in padding.
    if (const Divisor divisor(most == 0 && step > 0 ? 1 : step); divisor.serves(most)) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) quotients[i] = divisor.divide<kIsFp8>(value(i));
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) quotients[i] = careful_quotient<kIsFp8>(value(i), step);
    }

    Fragment<2 * kCodeBits> codes;
#pragma unroll
    for (int i = 0; i < kCodeBits / 2; ++i) {
      const float* q = quotients + i * 32 / kCodeBits;
      codes.words[i] = kIsFp8 ? e4m3_pair(q[0], q[1]) | e4m3_pair(q[2], q[3]) << 16 : e2m1_word(q);
    }
    return codes;
  }

  /// Stores those.
  template <int kCodeBits>
  void store(const QuantizeArguments& arguments, float step) const {
    Fragment<2 * kCodeBits> codes = this->codes<kCodeBits>(step);
    uint8_t* target =
        arguments.codes + row_ * arguments.code_pitch + (kCodeBits == 8 ? k_ : k_ / 2);
    if (is_whole(arguments)) {
      *reinterpret_cast<decltype(codes)*>(target) = codes;
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kCodeBits; ++i) {
      if (i * 8 / kCodeBits < count_) target[i] = codes.words[i / 4] >> i % 4 * 8;
    }
  }

 private:
  using Storage = typename Input::Storage;
  static constexpr int kBits = 8 * sizeof(Storage);

  static uint32_t bits_of(uint16_t element) { return element; }
  static uint32_t bits_of(float element) { return __float_as_uint(element); }
  static float widen(uint32_t bits) {
    if constexpr (kBits == 32) {
      return __uint_as_float(bits);
    } else {
      return Input::to_float(bits);
    }
  }

  template <bool kIsFp8>
  static __noinline__ float careful_quotient(float x, float step) {
    if (kIsFp8) return isfinite(x) ? __fdiv_rn(x, step) : quiet_nan();
    return isnan(step) || x == 0 ? 0 : __fdiv_rn(x, step);
  }

  [[nodiscard]] bool is_whole(const QuantizeArguments& arguments) const {
    return arguments.aligned && count_ == kRun;
  }
  uint32_t& word_of(int i) {
    return fragments_[i / kFragmentSize].words[i % kFragmentSize * kBits / 32];
  }

  Fragment<kBits> fragments_[2] = {};
  int row_;
  int k_;
  int count_;
};

}  // namespace sluice::device
