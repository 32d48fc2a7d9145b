#pragma once

#include "sluice/ops/linear.hpp"

namespace sluice {

void validate(const LinearSpec& spec);

/// Throws unless a plan of this spec, on this device, can run them.
void validate(const LinearSpec& spec, Device device, const LinearOperands& operands);

/// One of the two is given, as the weight asks, with any number of rows.
void validate_input(const WeightSpec& weight, Device device, const TensorView& input,
                    const MatrixView& quantized_input);

DType output_type(const LinearSpec& spec);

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
