#pragma once

// What attention's kernels, its reference and its cache share on the host.

#include "attention/kernels/sequences.cuh"
#include "sluice/ops/attention.hpp"

namespace sluice::attention {

constexpr int64_t kMostContext = 1 << 27;

/// bf16 or f16, with a cache of the same type or of e4m3.
void require_types(DType dtype, std::optional<DType> cache);

/// The sequences of valid operands.
device::attention::Batch batch_of(const AttentionSpec& spec, const AttentionOperands& operands);

/// What the dot product of a query and a stored key is multiplied by.
double logit_scale(const AttentionSpec& spec, const AttentionOperands& operands);

}  // namespace sluice::attention
