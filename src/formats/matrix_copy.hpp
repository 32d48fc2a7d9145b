#pragma once

#include "sluice/core/tensor.hpp"

// Copies of bf16, f16 or f32 host tensors with two axes and any strides.

namespace sluice {

/// The transposed view.
TensorView swap_axes(TensorView matrix);

/// Between views of one type and shape.
void copy_matrix(const TensorView& to, const TensorView& from);

TensorView contiguous_copy(const TensorView& matrix);

inline TensorView transpose(const TensorView& matrix) { return contiguous_copy(swap_axes(matrix)); }

}  // namespace sluice
