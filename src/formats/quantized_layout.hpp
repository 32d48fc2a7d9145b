#pragma once

#include <functional>

#include "formats/format.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {

/// The types and shapes that quantisers write, for any number of rows.
struct QuantizedLayout {
  WeightFormat format;
  int64_t k;
  ScaleSpan span;
  ScaleLayout scale_layout = ScaleLayout::RowMajor;
  DType float_scale = DType::F32;

  /// Throws InvalidArgument, naming the option that does not suit the format.
  void validate(bool power_of_two) const;

  /// Whether one scale depends on the whole matrix: NVFP4's global scale, or FP8's only one.
  [[nodiscard]] bool has_tensor_scale() const {
    return scaling(format) == Scaling::NV || span == ScaleSpan::Tensor;
  }
  [[nodiscard]] Dims scale_shape(int64_t rows) const;

  [[nodiscard]] MatrixView allocate(
      int64_t rows, const std::function<TensorView(DType, const Dims&)>& allocate_part) const;
};

/// The span of a weight's scales.
inline ScaleSpan weight_span(WeightFormat format) {
  return scaling(format) == Scaling::Block ? ScaleSpan::Block : ScaleSpan::Row;
}

}  // namespace sluice
