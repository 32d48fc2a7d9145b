#pragma once

// One head of a new token, from its load through its norm and RoPE to its store.

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "ops/cache/kernels/elements.cuh"
#include "ops/cache/kernels/row_norm.cuh"

namespace sluice::device::cache {

struct Norms {
  bool span_heads;
  bool of_values;
};

/// They index WriteArguments' parts.
constexpr int kQuery = 0;
constexpr int kKey = 1;
constexpr int kValue = 2;

/// One of some Indices, whose load is not waited for until its value is asked for.
class LateIndex {
 public:
  LateIndex() = default;
  LateIndex(const Indices& indices, int64_t index)
      : words_{indices.words[index << indices.wide],
               indices.words[(index << indices.wide) + indices.wide]},
        wide_(indices.wide) {}

  [[nodiscard]] int value() const { return Indices{words_, wide_}[0]; }

 private:
  int words_[2] = {};
  bool wide_ = false;
};

/// A few neighbouring lanes hold it. A wide head of values is several, from `first_value` on.
template <Pairing kPairing, Norms kNorms, class Element>
class Head {
 public:
  Head(const WriteArguments& arguments, int kind, int head, bool exists, int first_value = 0)
      : arguments_(arguments),
        part_(arguments.parts[kind]),
        kind_(kind),
        head_(head),
        first_value_(first_value),
        exists_(exists) {}

  /// Works out the addresses, so that load() has little left to do. A position outside the table
  /// leaves the head unrotated.
  __forceinline__ void locate(int token, uint32_t position) {
    input_ = part_.input.at(0, token, head_);
    norm_ = exists_ ? static_cast<const uint8_t*>(part_.norm) : nullptr;
    if (kNorms.span_heads && norm_ != nullptr)
      norm_ += head_ * kPairing.head_dim * size_of(part_.norm_type);
    angles_ = nullptr;
    if (kPairing.rotary_dim > 0 && exists_ && kind_ != kValue &&
        position < arguments_.position_count) {
      angles_ = static_cast<const uint8_t*>(arguments_.cos_sin) +
                position * arguments_.cos_sin_stride * size_of(arguments_.cos_sin_type);
    }
    norm_type_ = static_cast<int>(part_.norm_type);
    factor_ = part_.factor;
    // Or the compiler would put all that off until after the PDL wait.
    asm volatile("" : "+l"(input_), "+l"(norm_), "+l"(angles_), "+r"(norm_type_), "+f"(factor_));
  }

  /// Asks L2 for the norm's weight and the angles.
  void prefetch() const {
    const int column = 2 * pair_of(0);
    if (norm_ != nullptr && column < kPairing.head_dim)
      prefetch_to_l2(norm_ + column * size_of(norm_type()));
    if (angles_ != nullptr && column < kPairing.rotary_dim)
      prefetch_to_l2(angles_ + column * size_of(arguments_.cos_sin_type));
  }

  /// It waits for nothing that it loads.
  __forceinline__ void load() {
    __builtin_assume(__isGlobal(input_));
    for_each_run([&](int pass, int half, int start) {
      if constexpr (kRun > 1) {
        inputs_[pass][half] = *reinterpret_cast<const Run*>(input_ + 2 * start);
      } else {
        inputs_[pass][half] = {*reinterpret_cast<const uint16_t*>(input_ + 2 * start)};
      }
    });
    if (angles_ != nullptr) {
      with_words(angles_, arguments_.cos_sin_type, [&](const auto* table) SLUICE_INLINE {
        for_each_value([&](int pass, int i) {
          if (kPairing.has_rope(pair_of(pass)))
            cos_sin_[pass][i] =
                table[pair_of(pass) + i / kRun * (kPairing.rotary_dim / 2) + i % kRun];
        });
      });
    }
    if (norm_ == nullptr) return;
    with_words(norm_, norm_type(), [&](const auto* norm) SLUICE_INLINE {
      for_each_run([&](int pass, int half, int start) {
        unroll<kRun>([&](auto i) { weights_[pass][half * kRun + i] = norm[start + i]; });
      });
    });
  }

  /// By whole warps. `row` is that of a norm that spans heads.
  __forceinline__ void transform(RowScale row = {}) {
    for_each_value([&](int pass, int i) {
      values_[pass][i] =
          Element::to_float(inputs_[pass][i / kRun].words[i % kRun / 2] >> i % kRun % 2 * 16);
    });
    const bool is_normed_value = kNorms.of_values && kind_ == kValue;
    const float inverse_rms = measure(is_normed_value);
    if (norm_ != nullptr) {
      for_each_value([&](int pass, int i) {
        if constexpr (kNorms.span_heads) values_[pass][i] *= row.unit;
        values_[pass][i] *= (kNorms.span_heads ? row.factor : inverse_rms) *
                            as_float(weights_[pass][i], norm_type());
      });
    }
    if (is_normed_value) for_each_value([&](int pass, int i) { values_[pass][i] *= inverse_rms; });
    if (angles_ == nullptr) return;
    for_each_value([&](int pass, int i) {
      if (i >= kRun || !kPairing.has_rope(pair_of(pass))) return;
      const auto entry = [&](int at) {
        return as_float(cos_sin_[pass][at], arguments_.cos_sin_type);
      };
      Angle{entry(i), entry(kRun + i)}.rotate(
          values_[pass][kPairing.interleaved ? 2 * i : i],
          values_[pass][kPairing.interleaved ? 2 * i + 1 : kRun + i]);
    });
  }

  /// `place(index)` is the address of a value of the head. Runs of up to 8 stay together.
  template <class Stored, class Place>
  __forceinline__ void store(const Place& place) const {
    for_each_run([&](int pass, int half, int start) SLUICE_INLINE {
      const float* run = values_[pass] + half * kRun;
      if constexpr (sizeof(typename Stored::Storage) == 1) {
        float largest = 0;
        unroll<kRun>([&](auto i) { largest = fmaxf(largest, fabsf(run[i])); });
        if (part_.must_fit && largest > kMostThatFits) report(arguments_.status, Fault::Saturation);
      }
      store_values<Stored, kRun>(place(start), 0, run, factor_);
    });
  }

  /// Of a key or a value.
  template <class Stored>
  __forceinline__ void store_in_cache(int slot) const {
    if (!is_in_cache(slot, arguments_.slot_count, arguments_.status)) return;
    uint8_t* head = slot_address(arguments_, part_.output, slot, head_);
    store<Stored>([&](int index) { return head + index * sizeof(typename Stored::Storage); });
  }

 private:
  static constexpr int kRun = kPairing.run();
  static constexpr int kLanes = kPairing.lanes();
  static constexpr int kPairs = kPairing.head_dim / 2;
  static constexpr int kPasses = divide_up(kPairs, kLanes* kRun);

  /// As 16-bit values, they would be taken apart as soon as they were loaded.
  struct alignas(kRun > 1 ? 2 * kRun : 4) Run {
    uint32_t words[divide_up(kRun, 2)];
  };

  static int pair_of(int pass) { return (pass * kLanes + threadIdx.x % kLanes) * kRun; }
  [[nodiscard]] bool has(int pass) const {
    return exists_ && (kPasses * kLanes * kRun == kPairs || pair_of(pass) < kPairs);
  }
  [[nodiscard]] FloatType norm_type() const { return static_cast<FloatType>(norm_type_); }

  // Vectors are of f32 or of the head's own type.
  static int size_of(FloatType type) { return type == FloatType::F32 ? 4 : 2; }
  static float as_float(uint32_t bits, FloatType type) {
    return type == FloatType::F32 ? __uint_as_float(bits) : Element::to_float(bits);
  }
  template <class Visit>
  static __forceinline__ void with_words(const uint8_t* vector, FloatType type,
                                         const Visit& visit) {
    __builtin_assume(__isGlobal(vector));
    type == FloatType::F32 ? visit(reinterpret_cast<const uint32_t*>(vector))
                           : visit(reinterpret_cast<const uint16_t*>(vector));
  }

  template <class Visit>
  __forceinline__ void for_each_run(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int start = first_value_ + kPairing.start(pair_of(i / 2), i % 2);
      const bool is_in_head =
          kPairing.value_dim == kPairing.head_dim || kind_ != kValue || start < kPairing.value_dim;
      if (has(i / 2) && is_in_head) visit(i / 2, i % 2, start);
    }
  }

  template <class Visit>
  static __forceinline__ void for_each_value(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kPasses * 2 * kRun; ++i) visit(i / (2 * kRun), i % (2 * kRun));
  }

  /// Returns 1 / rms. Values whose squares leave fp32's range are first brought back into it.
  __forceinline__ float measure(bool is_normed_value) {
    const auto mean_square = [&](float unit) SLUICE_INLINE {
      float squares = 0;
      for_each_value([&](int pass, int i) {
        float& value = values_[pass][i] *= unit;
        squares = fmaf(value, value, squares);
      });
      return sum_over_lanes<kLanes>(squares) *
                 (is_normed_value ? 1.0f / kPairing.value_dim : 1.0f / kPairing.head_dim) +
             arguments_.epsilon * unit * unit;
    };
    const bool has_norm = (!kNorms.span_heads && norm_ != nullptr) || is_normed_value;
    if (!__any_sync(kAllLanes, has_norm)) return 1;
    float mean = mean_square(1);
    const bool is_out_of_range = has_norm && (mean > 0x1p100f || mean < 0x1p-100f);
    if (__any_sync(kAllLanes, is_out_of_range))
      mean = mean_square(!is_out_of_range ? 1 : mean > 1 ? 0x1p-80f : 0x1p90f);
    return rsqrtf(mean);
  }

  const WriteArguments& arguments_;
  const Part& part_;
  const int kind_;
  const int head_;
  const int first_value_;
  const bool exists_;
  const uint8_t* input_ = nullptr;
  const uint8_t* norm_ = nullptr;
  const uint8_t* angles_ = nullptr;
  int norm_type_ = 0;
  float factor_ = 1;
  Run inputs_[kPasses][2] = {};
  uint32_t weights_[kPasses][2 * kRun] = {};
  uint32_t cos_sin_[kPasses][2 * kRun] = {};
  float values_[kPasses][2 * kRun] = {};
};

}  // namespace sluice::device::cache
