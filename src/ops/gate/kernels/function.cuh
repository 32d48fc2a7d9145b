#pragma once

// The gate functions of the GEMM's epilogue, for kernels that have no GEMM.

#include "gemm/kernels/terms.cuh"

namespace sluice::device {

template <Gate kGate, bool kIsInterleaved>
struct GateOf {
  using Epilogue = Terms<F32, kGate, LateScale::None, false>;
  /// How many values make one output.
  static constexpr int kInputs = Epilogue::kGated ? 2 : 1;
  static constexpr bool kInHalves = Epilogue::kGated && !kIsInterleaved;

  /// Output i of the values that start at `gates` and, for gates in halves, at `ups`.
  static float apply(const float* gates, const float* ups, int i, float limit) {
    GemmArguments arguments;  // Only the limit is read, so this takes no memory.
    arguments.gate_limit = limit;
    if constexpr (kInputs == 1) {
      return Epilogue::activate(arguments, gates[i]);
    } else if constexpr (kInHalves) {
      return Epilogue::combine(arguments, gates[i], ups[i]);
    } else {
      return Epilogue::combine(arguments, gates[2 * i], gates[2 * i + 1]);
    }
  }
};

}  // namespace sluice::device
