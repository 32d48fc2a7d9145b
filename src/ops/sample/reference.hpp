#pragma once

// The sampling plans by sorting, in fp64. An edited logit is an f32, so each edit is rounded.

#include "ops/sample/kernels/options.cuh"
#include "sluice/core/dtype.hpp"

namespace sluice::sampling {

/// SamplePlan and RejectionSamplePlan.
void draw_reference(const device::DrawArguments& arguments, DType logits);

/// LogprobsPlan.
void score_reference(const device::DrawArguments& arguments, DType logits);

}  // namespace sluice::sampling
