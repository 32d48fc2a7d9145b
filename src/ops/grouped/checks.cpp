#include "ops/grouped/checks.hpp"

#include "formats/matrix_parts.hpp"
#include "ops/linear/checks.hpp"
#include "runtime/operands.hpp"

namespace sluice {

void require_row_capacity(const char* operand, int64_t rows, const WeightSpec& weight) {
  require(rows >= 1 && rows <= kMaxGroupedRows, operand, ": expected 1 to 2^25, got ", rows);
  require(rows * std::max(weight.n, weight.k) <= int64_t{1} << 37, operand,
          ": expected at most 2^37 values in all, got ", rows, " rows for ", weight);
}

void require_short_pitch(const TensorView& input) {
  require(input.shape[0] <= 1 || byte_size(input.dtype, input.strides[0]) >> 32 == 0,
          "input: expected a row stride under 2^32 bytes, got strides ", input.strides);
}

void require_bank_terms(const BankSpec& bank, const char* alphas_name, const TensorView& alphas,
                        const char* bias_name, const TensorView& bias, Device device) {
  if (alphas.is_set())
    require_contiguous(alphas_name, alphas, {DType::F32}, {bank.matrices}, device);
  if (bias.is_set()) {
    require_contiguous(bias_name, bias, {DType::BF16, DType::F16, DType::F32},
                       {bank.matrices, bank.weight.n}, device);
  }
}

void validate(const BankSpec& bank, DType output_type, Device device,
              const GroupedOperands& operands) {
  const WeightSpec& weight = bank.weight;
  require(operands.bank.spec() == bank, "bank: expected ", bank, ", got ", operands.bank.spec());
  require_device("bank", operands.bank.device(), device);
  validate_input(weight, device, operands.input, operands.quantized_input);
  if (!operands.input.is_set()) {
    // The product reads the codes of 16 values at a time.
    require_rows("quantized_input.codes", operands.quantized_input.codes, device,
                 byte_size(weight.activation, 16));
  }
  require_short_pitch(input_rows(operands));
  require_bank_terms(bank, "alphas", operands.alphas, "bias", operands.bias, device);

  const TensorView& output = operands.output;
  const int64_t width = weight.gating == Gating::None ? weight.n : weight.n / 2;
  require(output.dtype == output_type && output.rank() == 2 && output.shape[1] == width,
          "output: expected ", output_type, "[rows, ", width, "], got ", output);
  require_rows("output", output, device, byte_size(output_type, 1));
  require_writable("output", output);
  require_apart(output, operands);
}

void require_apart(const TensorView& output, const GroupedOperands& operands) {
  for (const auto& [name, view] : {std::pair{"input", &operands.input},
                                   {"alphas", &operands.alphas},
                                   {"bias", &operands.bias}}) {
    if (view->is_set()) require_disjoint("output", output, name, *view);
  }
  for_each_part(operands.quantized_input, [&](const char*, const TensorView& part) {
    require_disjoint("output", output, "quantized_input", part);
  });
}

}  // namespace sluice
