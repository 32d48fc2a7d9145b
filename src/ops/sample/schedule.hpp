#pragma once

// The sampling kernels, and their grids.

#include "plan/launches.hpp"

namespace sluice::sampling {

/// Temperature, top-k and top-p alone.
BuiltinKernel plain_kernel(DType logits);
BuiltinKernel options_kernel(DType logits);
BuiltinKernel rejection_kernel(DType logits);
BuiltinKernel logprobs_kernel(DType logits);

/// A cluster for each of `rows`.
LaunchConfig cluster_per_row(int64_t rows, int64_t vocabulary, const DeviceProperties& device,
                             int shared_bytes);

}  // namespace sluice::sampling
