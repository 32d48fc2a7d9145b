#pragma once

// What is done to a sum before it is stored, apart from where it lies.

#include "device/floats.cuh"
#include "matmul/kernels/arguments.cuh"

namespace sluice::device {

template <class OutputElement, Gate kGate, LateScale kLateScale>
struct Terms {
  using Output = OutputElement;
  static constexpr bool kGated = kGate != Gate::None;
  static constexpr bool kScalesRows = kLateScale == LateScale::Rows;

  /// The bias is loaded long before it is used, and converted only then so that nothing waits.
  static uint32_t bias_bits(const ProductArguments& arguments, int channel) {
    if (arguments.bias == nullptr) return 0;
    const int row = source_row(channel, arguments.weight.n, kGated && arguments.bias_in_halves);
    return arguments.bias_type == BiasType::F32 ? static_cast<const uint32_t*>(arguments.bias)[row]
                                                : static_cast<const uint16_t*>(arguments.bias)[row];
  }

  static float bias_value(const ProductArguments& arguments, uint32_t bits) {
    return arguments.bias_type == BiasType::F16
               ? F16::to_float(bits)
               : __uint_as_float(arguments.bias_type == BiasType::BF16 ? bits << 16 : bits);
  }

  static float row_scale(const ProductArguments& arguments, int row) {
    const InputScales& scales = arguments.input_scales;
    return kScalesRows ? scales.data[min(row, arguments.rows - 1) * scales.row_stride] : 1;
  }

  /// With the input's global scale, if that is on the device.
  static float alpha(const ProductArguments& arguments) {
    const float* global = arguments.input_global_scale;
    if (kLateScale != LateScale::Global || global == nullptr) return arguments.alpha;
    return arguments.global_divides ? __fdividef(arguments.alpha, *global)
                                    : arguments.alpha * *global;
  }

  static float combine(const ProductArguments& arguments, float gate, float up) {
    if constexpr (kGate == Gate::SwiGLU) return times_sigmoid(gate, gate) * up;
    if constexpr (kGate == Gate::GeGLU) return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up;
    if constexpr (kGate == Gate::GeGLUTanh) {
      return times_sigmoid(gate, gate * fmaf(gate * gate, 0.071354816f, 1.5957691f)) * up;
    }
    // By comparisons, since fminf would drop a NaN.
    const float limit = arguments.gate_limit;
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return times_sigmoid(gate, 1.702f * gate) * (up + 1);
  }

 private:
  static float times_sigmoid(float value, float argument) {
    return __fdividef(value, 1 + __expf(-argument));
  }
};

}  // namespace sluice::device
