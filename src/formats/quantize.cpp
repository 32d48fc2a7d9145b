#include "sluice/formats/quantize.hpp"

#include <cmath>

#include "formats/host_matrix.hpp"
#include "formats/quantized_layout.hpp"
#include "formats/rounding.hpp"

namespace sluice {
namespace {

bool has_quantizer(WeightFormat format) {
  return code_dtype(format) == DType::E4M3 || code_dtype(format) == DType::E2M1;
}

void require_plain(const MatrixView& matrix) {
  validate(matrix);
  require_host(matrix);
  require(is_plain(matrix.format), "matrix: expected bf16, f16 or f32, got ", matrix.format);
  require(!matrix.global_scale.is_set(), "global_scale: expected none, got ", matrix.global_scale);
}

float require_finite(const Magnitudes& found) {
  require(std::isfinite(found.largest), "values: expected finite numbers, got ",
          std::isnan(found.largest) ? "a NaN" : "an infinity");
  return found.largest;
}

}  // namespace

void QuantizedLayout::validate(bool power_of_two) const {
  require(has_quantizer(format), "format: expected ", FormatNames{has_quantizer}, ", got ", format);
  const bool is_fp8 = !is_microscaled(format);
  require(is_fp8 || k % scale_block(format) == 0, "matrix: expected K to be a multiple of ",
          scale_block(format), " for ", format, ", got ", k);
  const ScaleSpan wide = scaling(format) == Scaling::Row ? ScaleSpan::Tensor : weight_span(format);
  require(span == ScaleSpan::Row || span == wide, "span: expected Row",
          wide == ScaleSpan::Tensor ? " or Tensor" : (wide == ScaleSpan::Block ? " or Block" : ""),
          " for ", format);
  require(
      scale_layout == ScaleLayout::RowMajor || (scale_layout == ScaleLayout::Swizzled && !is_fp8),
      "scale_layout: expected row-major for ", format);
  require(!power_of_two || scaling(format) != Scaling::NV, "power_of_two: expected false for ",
          format, "; mxfp4 has such scales");
  require(float_scale == DType::F32 ||
              (is_fp8 && (float_scale == DType::BF16 || float_scale == DType::F16)),
          "scale_dtype: expected f32, or for fp8 and fp8-block bf16 or f16, got ", float_scale);
}

Dims QuantizedLayout::scale_shape(int64_t rows) const {
  if (scaling(format) == Scaling::Row) return span == ScaleSpan::Tensor ? Dims{1} : Dims{rows, 1};
  const int64_t columns = ceil_div(k, scale_block(format));
  if (scale_layout == ScaleLayout::Swizzled) return swizzled_shape(rows, columns);
  return {span == ScaleSpan::Block ? ceil_div(rows, kFp8Block) : rows, columns};
}

MatrixView QuantizedLayout::allocate(
    int64_t rows, const std::function<TensorView(DType, const Dims&)>& allocate_part) const {
  const bool is_fp4 = code_dtype(format) == DType::E2M1;
  MatrixView matrix{
      .format = format,
      .codes = allocate_part(is_fp4 ? DType::U8 : DType::E4M3, {rows, is_fp4 ? k / 2 : k}),
      .scales = allocate_part(is_microscaled(format) ? scale_dtype(format) : float_scale,
                              scale_shape(rows)),
      .scale_layout = scale_layout};
  if (scaling(format) == Scaling::NV) {
    matrix.global_scale = allocate_part(DType::F32, {1});
    matrix.global_scale_rule = GlobalScaleRule::Divide;
  }
  return matrix;
}

float largest_magnitude(const MatrixView& plain) {
  require_plain(plain);
  return require_finite(magnitudes(plain.codes));
}

MatrixView quantize(const MatrixView& plain, WeightFormat format, const QuantizeOptions& options) {
  require_plain(plain);
  const QuantizedLayout layout{format, plain.k(), options.span.value_or(weight_span(format)),
                               options.scale_layout, options.scale_dtype};
  layout.validate(options.power_of_two);
  MatrixView result = layout.allocate(plain.n(), allocate_host_tensor);
  std::memset(result.scales.data, 0, result.scales.size_bytes());
  if (layout.has_tensor_scale()) {
    const float largest =
        options.largest_magnitude ? *options.largest_magnitude : largest_magnitude(plain);
    require(std::isfinite(largest) && largest >= 0,
            "largest_magnitude: expected a finite number from 0 up, got ", largest);
    write_tensor_scale(result, largest, options.power_of_two);
  }
  require_finite(round_into(plain.codes, result, layout.has_tensor_scale(), options.power_of_two));
  return result;
}

}  // namespace sluice
