#pragma once

// From a token's projections to its decay and its step.

#include "device/activations.cuh"
#include "ops/recurrent/kernels/arguments.cuh"

namespace sluice::device::recurrent {

/// It keeps a NaN, which fmaxf would hide.
inline float at_least(float value, float least) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  return value;
}

/// What one token has for one column of `decay`. It only loads until it is asked.
template <Shape kShape>
struct Gate {
  const Gates& gates;
  int head;
  int column;
  int token;
  uint32_t a_log = gates.a_log.bits(0, head);
  uint32_t dt_bias = gates.dt_bias.bits(0, column);
  uint32_t decay = gates.decay.bits(token, column);
  uint32_t given_beta = gates.beta.bits(token, head);

  static Gate load(const Gates& gates, int token, int head, int channel = 0) {
    return {gates, head, kShape.is_kda() ? head * kShape.key_dim + channel : head, token};
  }

  /// In place, for values of its column.
  template <int kCount>
  __forceinline__ void to_log_decays(float (&values)[kCount]) const {
    if (is_activated()) return;
    const float rate = expf(gates.a_log.value(a_log)), bias = gates.dt_bias.value(dt_bias);
    if (gates.decay_bound > 0) {
#pragma unroll
      for (float& value : values) value = -gates.decay_bound * sigmoid(rate * (value + bias));
    } else {
#pragma unroll
      for (float& value : values) value = -rate * time_step(value + bias);
    }
  }
  [[nodiscard]] float log_decay() const {
    float values[] = {gates.decay.value(decay)};
    to_log_decays(values);
    return values[0];
  }

  [[nodiscard]] float beta() const {
    const float given = gates.beta.value(given_beta);
    if (is_activated()) return gates.beta_scale * given;
    return gates.beta_scale *
           (kShape.is_delta() ? sigmoid(given)
                              : time_step(gates.decay.value(decay) + gates.dt_bias.value(dt_bias)));
  }

 private:
  [[nodiscard]] bool is_activated() const { return gates.a_log.data == nullptr; }
  [[nodiscard]] float time_step(float x) const {
    return -at_least(-at_least(softplus(x), gates.min_step), -gates.max_step);
  }
};

/// For sums over a chunk, where a far smaller one would swallow the rest. 2^-48 serves as zero.
inline float to_log2_decay(float log_decay) { return at_least(kLog2E * log_decay, -48); }

template <class Element>
float2 unpack(uint32_t word) {
  return {Element::to_float(word), Element::to_float(word >> 16)};
}

}  // namespace sluice::device::recurrent
