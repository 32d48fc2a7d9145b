#pragma once

// What is done to a sum before it is stored, apart from where it lies.

#include "device/floats.cuh"
#include "device/predicated.cuh"
#include "gemm/kernels/arguments.cuh"
#include "gemm/kernels/tile.cuh"

namespace sluice::device {

template <class OutputElement, Gate kGate, LateScale kLateScale, bool kIsGrouped>
struct Terms {
  using Output = OutputElement;
  static constexpr bool kGated = kGate != Gate::None && kGate < Gate::ReLU2;
  static constexpr bool kScalesRows = kLateScale == LateScale::Rows;
  static constexpr bool kGrouped = kIsGrouped;

  static bool has_residual(const GemmArguments& arguments) {
    return !kGrouped && arguments.residual != nullptr;
  }

  static float residual_if(bool exists, const typename Output::Storage* address) {
    return Output::to_float(load_if(exists, address));
  }

  static float factor(const GemmArguments& arguments, const Tile& tile, int channel) {
    return arguments.weight.factors[tile.matrix * arguments.weight.n + channel];
  }

  /// The bias is loaded long before it is used, and converted only then so that nothing waits.
  static uint32_t bias_bits(const GemmArguments& arguments, const Tile& tile, int channel) {
    if (arguments.bias == nullptr) return 0;
    const int n = arguments.weight.n;
    const int row = source_row(channel, n, kGated && arguments.bias_in_halves);
    return load_float_bits(arguments.bias, arguments.bias_type, tile.matrix * n + row);
  }

  static float bias_value(const GemmArguments& arguments, uint32_t bits) {
    return float_from_bits(bits, arguments.bias_type);
  }

  static float row_scale(const GemmArguments& arguments, const Tile& tile, int row) {
    if (!kScalesRows) return 1;
    if (kGrouped) return tile.row_scale(row - tile.first_row);
    const InputScales& scales = arguments.input_scales;
    return static_cast<const float*>(scales.data)[min(row, tile.end_row - 1) * scales.row_stride];
  }

  /// With the matrix's own, and the input's global scale if that is on the device.
  static float alpha(const GemmArguments& arguments, const Tile& tile) {
    float alpha = arguments.alpha;
    if (kGrouped && arguments.alphas != nullptr) alpha *= arguments.alphas[tile.matrix];
    const float* global = arguments.input_global_scale;
    if (kLateScale != LateScale::Global || global == nullptr) return alpha;
    return arguments.global_divides ? __fdividef(alpha, *global) : alpha * *global;
  }

  static float combine(const GemmArguments& arguments, float gate, float up) {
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

  /// For a channel with no partner.
  static float activate(const GemmArguments& arguments, float value) {
    if constexpr (kGate == Gate::ReLU2) return value < 0 ? 0 : value * value;
    if constexpr (kGate == Gate::SoftCap) {
      return arguments.gate_limit * tanhf(__fdividef(value, arguments.gate_limit));
    }
    return value;
  }

 private:
  static float times_sigmoid(float value, float argument) {
    return __fdividef(value, 1 + __expf(-argument));
  }
};

}  // namespace sluice::device
