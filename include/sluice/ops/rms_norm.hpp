#pragma once

#include <optional>

#include "sluice/formats/quantize.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct RmsNormState;
}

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

  bool operator==(const RmsNormSpec&) const = default;
};

/// Rows are [M, K] with any stride; those that start on 16-byte boundaries are faster. `sum` and
/// `output` may each be the input or the residual. Nothing else that is written overlaps anything.
struct RmsNormOperands {
  TensorView input{};
  TensorView residual{};  ///< Optional.
  TensorView weight{};    ///< [K]. Left out, it is all ones.
  TensorView sum{};       ///< Receives input + residual. Optional.
  TensorView output{};    ///< Optional beside a quantised one.
  /// For a spec with a format: the bits that a QuantizePlan would make of `output`.
  MatrixView quantized_output{};
  float epsilon = 1e-6F;
  float weight_offset = 0;  ///< 1 for Gemma.
};

/// output = x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset) for each row, where x is
/// input + residual, rounded to the rows' type.
class RmsNormPlan : public detail::Handle<const detail::RmsNormState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  RmsNormPlan(const Stream& stream, const RmsNormSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const RmsNormSpec& spec, const DeviceProperties& device);

  /// A new quantised output on the plan's stream, with scales of zero: a scale of the whole matrix
  /// is yours to fill. slice_rows() makes it serve fewer rows.
  [[nodiscard]] MatrixView allocate_quantized_output(int64_t rows) const;

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const RmsNormOperands& operands) const;

  [[nodiscard]] const RmsNormSpec& spec() const;

  /// Scale: the quantised output's global scale was not set, and every value of it is NaN.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
