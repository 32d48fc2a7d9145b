#include "ops/grouped/reference.hpp"

#include "formats/host_matrix.hpp"
#include "ops/linear/reference.hpp"
#include "weights/pack/host_layout.hpp"

namespace sluice {
namespace {

/// The values of a row whose scales are `shift` rows further on.
ExactLinear::Values input_row(const GroupedOperands& operands, int64_t row, int64_t shift) {
  if (shift == 0) return exact_row(operands.input, operands.quantized_input, row);
  MatrixView repeated = operands.quantized_input;
  repeated.codes.data = row_start(repeated.codes, row);
  repeated.codes.shape[0] = row + shift + 1;
  repeated.codes.strides[0] = 0;
  return exact_row({}, repeated, row + shift);
}

}  // namespace

void grouped_reference(const device::Routes& routes, const GroupedOperands& operands,
                       const Gate& gate) {
  const detail::PackedState& bank = operands.bank.backend();
  for (int index = 0; index < routes.groups; ++index) {
    const auto [matrix, rows, first_row, first_scale_row] = routes.check(routes.read(index));
    if (rows == 0) continue;
    LinearResult result{.weights = host_matrices(bank, matrix),
                        .gating = bank.spec.gating,
                        .gate = gate,
                        .output = operands.output.slice(0, first_row, first_row + rows)};
    if (operands.bias.is_set()) result.bias = operands.bias.slice(0, matrix, matrix + 1);
    if (operands.alphas.is_set())
      result.alpha = static_cast<const float*>(operands.alphas.data)[matrix];
    std::vector<ExactLinear::Values> inputs(rows);
    for (int row = 0; row < rows; ++row) {
      inputs[row] =
          input_row(operands, routes.source(first_row + row), first_scale_row - first_row);
    }
    ExactLinear(result, std::move(inputs)).write_output();
  }
}

}  // namespace sluice
