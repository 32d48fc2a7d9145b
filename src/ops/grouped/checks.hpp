#pragma once

#include "sluice/ops/grouped.hpp"

namespace sluice {

/// Kernels count a launch's rows and a group's tiles in 32 bits.
constexpr int64_t kMaxGroupedRows = int64_t{1} << 25;

/// For a product with so many rows of output in all. `operand` is the field that they come from.
void require_row_capacity(const char* operand, int64_t rows, const WeightSpec& weight);

/// Kernels find a row with one 32-bit multiplication.
void require_short_pitch(const TensorView& input);

/// The per-matrix operands, each of which may be left out.
void require_bank_terms(const BankSpec& bank, const char* alphas_name, const TensorView& alphas,
                        const char* bias_name, const TensorView& bias, Device device);

/// Throws unless a plan for this bank can run them, whatever their numbers of rows.
void validate(const BankSpec& bank, DType output_type, Device device,
              const GroupedOperands& operands);

/// The output overlaps none of the tensors that a product reads.
void require_apart(const TensorView& output, const GroupedOperands& operands);

}  // namespace sluice
