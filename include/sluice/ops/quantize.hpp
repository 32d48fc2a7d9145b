#pragma once

#include "sluice/formats/quantize.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct QuantizeSpec {
  /// NVFP4, MXFP4, FP8, FP8Block or MXFP8.
  WeightFormat format = WeightFormat::FP8;
  int64_t k = 0;
  int64_t max_rows = 0;
  DType input = DType::BF16;  ///< bf16, f16 or f32.
  /// Row suits activations: a scale for each token, or for each 128 of its values. The weights of
  /// FP8Block have Block.
  ScaleSpan span = ScaleSpan::Row;
  /// FP8 and FP8Block: rounds the scales that the plan chooses up to powers of two.
  bool power_of_two = false;
  /// NVFP4, MXFP4 and MXFP8. The padding of swizzled scales is left as it is.
  ScaleLayout scale_layout = ScaleLayout::RowMajor;
  /// NVFP4's global scale, or FP8's only one, is read from the output and not computed.
  bool given_scale = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Refuses a spec that would compute one scale from several rows. All others give a row the same
  /// bits in any batch.
  bool batch_invariant = false;

  bool operator==(const QuantizeSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct QuantizeOperands {
  TensorView input{};
  MatrixView output{};
};

/// Rounds activations or weights on the device, to the bits that quantize() gives. NaN and infinity
/// count towards no scale: FP8 stores them as NaN, and FP4 makes their block NaN. docs/quantize.md
/// has the arithmetic.
///
/// Faults. Scale: a given scale was not positive and finite, and every value is NaN.
class QuantizePlan : public Plan<QuantizeSpec, QuantizeOperands> {
 public:
  using Plan::Plan;

  /// A new output on the plan's stream, with scales of zero. slice_rows() makes it serve fewer
  /// rows.
  [[nodiscard]] MatrixView allocate_output(int64_t rows) const;
};

}  // namespace sluice
