#include "sluice/formats/quantize.hpp"

#include <cmath>

#include "formats/host_matrix.hpp"
#include "formats/quantized_layout.hpp"
#include "formats/rounding.hpp"

namespace sluice {
namespace {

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
