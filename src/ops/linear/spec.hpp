#pragma once

// What dense and grouped GEMMs share of their specs and operands.

#include "plan/operand_table.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

void validate(const LinearSpec& spec);

/// What the forms of a GEMM's operands name.
Symbols gemm_symbols(const LinearSpec& spec);

/// What the operand table cannot say of a quantised input. Rows of microscaled codes start on a
/// multiple of `alignment` bytes, and the others on one of 16.
void check_quantized_input(const MatrixView& input, int64_t alignment);

/// An e4m3 output has a scale, and no other has.
void check_output_scale(const char* operand, std::optional<float> scale, DType output);

DType output_type(const LinearSpec& spec);

/// Whether the epilogue has a gate, ReLU2 or a soft cap.
inline bool is_nonlinear(const LinearSpec& spec) {
  return spec.weight.gating != Gating::None || spec.gate || spec.soft_cap != 0;
}

/// All but whether a function that needs gating has it.
void require_epilogue(Gating gating, const Gate& gate, float soft_cap);

/// The input, or the codes of a quantised one.
template <class Operands>
const TensorView& input_rows(const Operands& operands) {
  return operands.input.is_set() ? operands.input : operands.quantized_input.codes;
}

template <class Operands>
bool adds_residual(const Operands& operands) {
  return operands.residual.is_set() && operands.beta != 0;
}

}  // namespace sluice
