#pragma once

#include "sluice/core/tensor.hpp"

// Copies of host tensors with two axes, any strides, and elements of 1, 2 or 4 bytes.

namespace sluice {

/// The transposed view.
TensorView swap_axes(TensorView matrix);

/// Between views of one type and shape.
void copy_matrix(const TensorView& to, const TensorView& from);

TensorView contiguous_copy(const TensorView& matrix);

inline TensorView transpose(const TensorView& matrix) { return contiguous_copy(swap_axes(matrix)); }

}  // namespace sluice
