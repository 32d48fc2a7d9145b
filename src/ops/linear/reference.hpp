#pragma once

#include <functional>
#include <vector>

#include "sluice/ops/linear_check.hpp"

namespace sluice {

/// A GEMM's operands as exact values.
class ExactLinear {
 public:
  using Values = std::vector<double>;

  /// A row of the weight.
  struct Channel {
    size_t matrix = 0;  ///< In `weights`.
    int64_t row = 0;    ///< In that.
    Values weights;
    double bias = 0;
  };

  explicit ExactLinear(const LinearResult& result);
  /// With these rows in place of the result's input.
  ExactLinear(const LinearResult& result, std::vector<Values> inputs);

  /// Writes result.output: fp64 throughout, rounded once. The operands have been checked.
  void write_output() const;

  /// From several threads, for each column of the output: its channel or, with gating, its two.
  void for_each_column(
      const std::function<void(int64_t, const std::vector<Channel>&)>& visit) const;

  [[nodiscard]] const std::vector<Values>& inputs() const { return inputs_; }
  /// Before any gate.
  [[nodiscard]] double linear(int64_t row, const Channel& channel) const;
  /// What a gate multiplies by, and what it multiplies.
  [[nodiscard]] double activation(double gate) const;
  [[nodiscard]] double partner(double up) const;
  /// ReLU2, the soft cap or nothing, for a weight with no gating.
  [[nodiscard]] double ungated(double value) const;
  /// With beta.
  [[nodiscard]] double residual(int64_t row, int64_t column) const;

 private:
  const LinearResult& result_;
  std::vector<Values> inputs_;
  Values biases_;
};

/// Of whichever of the two is set.
ExactLinear::Values exact_row(const TensorView& input, const MatrixView& quantized_input,
                              int64_t row);

/// The magnitude by which a host matrix's global scale multiplies it.
double global_factor(const MatrixView& matrix);

/// Of a host matrix of floats.
double read_element(const TensorView& matrix, int64_t row, int64_t column);

}  // namespace sluice
