#pragma once

#include <optional>

#include "sluice/formats/quantize.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct RmsNormSpec {
  int64_t k = 0;  ///< At most 32,768.
  int64_t max_rows = 0;
  DType dtype = DType::BF16;      ///< Of all rows: bf16, f16 or f32.
  std::optional<DType> weight{};  ///< One of the same; by default the rows' type.
  /// The format of `quantized_output`, if there is to be one. The next three are as in a
  /// QuantizeSpec, but a scale of the whole matrix is always read from the output.
  std::optional<WeightFormat> format{};
  ScaleSpan span = ScaleSpan::Row;
  bool power_of_two = false;
  ScaleLayout scale_layout = ScaleLayout::RowMajor;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// The input has an RMS norm of its own, before the residual is added to it.
  bool sandwich = false;

  bool operator==(const RmsNormSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct RmsNormOperands {
  TensorView input{};
  TensorView residual{};
  TensorView weight{};
  TensorView sum{};
  TensorView output{};
  MatrixView quantized_output{};
  float epsilon = 1e-6F;
  float weight_offset = 0;
  TensorView input_weight{};
  float sum_scale = 1;
};

/// output = x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset) for each row, where x is
/// input + residual, rounded to the rows' type. In a sandwich, x is
/// (norm(input) + residual) * sum_scale, by the same formula with input_weight. It is
/// batch-invariant.
///
/// Faults. Scale: the quantised output's global scale was not set, and every value of it is NaN.
class RmsNormPlan : public Plan<RmsNormSpec, RmsNormOperands> {
 public:
  using Plan::Plan;

  /// A new quantised output on the plan's stream, with scales of zero: a scale of the whole matrix
  /// is yours to fill. slice_rows() makes it serve fewer rows.
  [[nodiscard]] MatrixView allocate_quantized_output(int64_t rows) const;
};

}  // namespace sluice
