#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/quantize/output.hpp"
#include "ops/rms_norm/rms_norm.hpp"

namespace sluice {

void rms_norm_reference(const RmsNormSpec& spec, const RmsNormOperands& operands,
                        device::FaultRecord* status) {
  const auto or_scratch = [&](const TensorView& view) {
    return view.is_set() ? view : allocate_host_tensor(spec.dtype, operands.input.shape);
  };
  const TensorView sum = or_scratch(operands.sum);
  const TensorView output = or_scratch(operands.output);
  std::vector<double> weights(spec.k, 1);
  if (operands.weight.is_set()) decode(operands.weight.dtype, operands.weight.data, weights);

  std::vector<double> values(spec.k);
  std::vector<double> residuals(spec.k);
  for (int64_t row = 0; row < operands.input.shape[0]; ++row) {
    decode(spec.dtype, row_start(operands.input, row), values);
    if (operands.residual.is_set()) {
      decode(spec.dtype, row_start(operands.residual, row), residuals);
      for (int64_t k = 0; k < spec.k; ++k) values[k] += residuals[k];
    }
    encode(spec.dtype, values, row_start(sum, row));
    decode(spec.dtype, row_start(sum, row), values);

    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const double root = std::sqrt(squares / static_cast<double>(spec.k) + operands.epsilon);
    for (int64_t k = 0; k < spec.k; ++k) {
      values[k] = values[k] / root * (weights[k] + operands.weight_offset);
    }
    encode(spec.dtype, values, row_start(output, row));
  }
  if (spec.format) quantize_on_host(quantizer_of(spec), output, operands.quantized_output, status);
}

}  // namespace sluice
