#pragma once

// What attention's kernels, its reference and its cache share on the host.

#include "attention/kernels/sequences.cuh"
#include "sluice/ops/attention.hpp"

namespace sluice::attention {

constexpr int64_t kMostContext = 1 << 27;

/// bf16 or f16, with a cache of the same type or of e4m3.
void require_types(DType dtype, std::optional<DType> cache);

/// A multiple of 8, up to 512.
void require_head_dim(const char* name, int64_t dim);

/// Of any spec with the two sizes.
int64_t value_dim(const auto& spec) { return spec.value_dim.value_or(spec.head_dim); }

/// The sequences of valid operands.
device::attention::Batch batch_of(const AttentionSpec& spec, const AttentionOperands& operands);

/// What the dot product of a query and a stored key is multiplied by.
double logit_scale(const AttentionSpec& spec, const AttentionOperands& operands);

}  // namespace sluice::attention
