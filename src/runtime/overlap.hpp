#pragma once

#include "sluice/core/tensor.hpp"

namespace sluice {

/// Whether two views share memory. It is exact for slices and permutations of one tensor. For
/// strides so unrelated that a short search cannot tell, it is true.
bool may_overlap(const TensorView& first, const TensorView& second);

}  // namespace sluice
