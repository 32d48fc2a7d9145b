#pragma once

#include "sluice/ops/linear.hpp"

namespace sluice {

/// Host copies of what a LinearPlan was given and what it wrote, or matching slices of them.
struct LinearResult {
  TensorView input{};
  MatrixView quantized_input{};
  /// What was packed.
  std::vector<MatrixView> weights{};
  Gating gating = Gating::None;
  /// Without gating, only ReLU2 has an effect.
  Gate gate{};
  TensorView bias{};
  /// As it was before the call.
  TensorView residual{};
  TensorView output{};
  float alpha = 1;
  float beta = 1;
  float soft_cap = 0;
  float output_scale = 1;  ///< Of an output in e4m3.
};

struct LinearError {
  /// The largest of each element's error over its bound. At most 1 if the output is right.
  double worst_share_of_bound = 0;
  int64_t worst_row = 0;
  int64_t worst_column = 0;
  /// The norm of the errors over the norm of the exact output, where that is finite.
  double relative_norm = 0;

  [[nodiscard]] bool is_within_bound() const { return worst_share_of_bound <= 1; }
};

/// Compares each output with its fp64 value, under the bound that docs/linear.md derives.
LinearError check_linear(const LinearResult& result);

}  // namespace sluice
