#pragma once

#include "ops/sample/kernels/arguments.cuh"
#include "sluice/core/dtype.hpp"

namespace sluice {

/// Writes one row's token and moves its seed on, by sorting and in fp64.
void sample_reference(const device::SampleArguments& arguments, DType logits, int row);

}  // namespace sluice
