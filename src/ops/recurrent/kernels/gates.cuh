#pragma once

// From a token's projections to its decay and its step.

#include "device/floats.cuh"
#include "ops/recurrent/kernels/arguments.cuh"

namespace sluice::device::recurrent {

constexpr float kLog2E = 1.44269504F;

inline float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
inline float silu(float x) { return x * sigmoid(x); }

/// Small results keep their relative accuracy, since they set how long the state remembers.
inline float softplus(float x) {
  const float small = fast_exp2(-kLog2E * fabsf(x));
  const float series = small * (1 - small * (0.5F - small * (1.0F / 3)));
  return fmaxf(x, 0) + (small < 1.0F / 32 ? series : __log2f(1 + small) * (1 / kLog2E));
}

/// Of one column of `decay`.
template <Shape kShape>
class Gate {
 public:
  Gate(const Gates& gates, int head, int channel)
      : gates_(gates),
        head_(head),
        column_(kShape.is_kda() ? head * kShape.key_dim + channel : head),
        rate_(expf(gates.a_log[head])),
        bias_(gates.dt_bias[column_]) {}

  [[nodiscard]] uint32_t load(int token) const { return gates_.decay.bits(token, column_); }

  [[nodiscard]] float log_decay(uint32_t loaded) const {
    const float x = biased(loaded);
    if (is_activated()) return x;
    return gates_.decay_bound > 0 ? -gates_.decay_bound * sigmoid(rate_ * x)
                                  : -rate_ * time_step(x);
  }

  /// For sums over a chunk, where a far smaller one would swallow the rest. 2^-48 serves as zero.
  [[nodiscard]] float log2_decay(uint32_t loaded) const {
    const float exponent = kLog2E * log_decay(loaded);
    return exponent < -48 ? -48 : exponent;
  }

  [[nodiscard]] float beta(int token, uint32_t loaded) const {
    if (!kShape.is_delta() && !is_activated()) return gates_.beta_scale * time_step(biased(loaded));
    const float given = gates_.beta.at(token, head_);
    return gates_.beta_scale * (is_activated() ? given : sigmoid(given));
  }

 private:
  [[nodiscard]] bool is_activated() const { return gates_.a_log.data == nullptr; }
  [[nodiscard]] float biased(uint32_t loaded) const {
    return float_from_bits(loaded, gates_.decay.type) + bias_;
  }
  /// It keeps a NaN, which fminf would hide.
  [[nodiscard]] float time_step(float x) const {
    const float step = softplus(x);
    return step < gates_.min_step   ? gates_.min_step
           : step > gates_.max_step ? gates_.max_step
                                    : step;
  }

  const Gates& gates_;
  int head_;
  int column_;
  float rate_;
  float bias_;
};

template <class Element>
float2 unpack(uint32_t word) {
  return {Element::to_float(word), Element::to_float(word >> 16)};
}

}  // namespace sluice::device::recurrent
