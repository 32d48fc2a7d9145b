#pragma once

// Checks of matrices that are operands. Messages name the operand, then its part.

#include "sluice/formats/matrix.hpp"

namespace sluice {

/// A valid matrix of this format that stored_matrix() can take on `device`.
void require_matrix(const char* operand, const MatrixView& matrix, WeightFormat format,
                    Device device);

}  // namespace sluice
