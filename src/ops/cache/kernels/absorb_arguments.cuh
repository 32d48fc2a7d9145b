#pragma once

// Read by the host and by the kernel.

#include "ops/head_linear/kernels/arguments.cuh"

namespace sluice::device::cache {

/// Of a latent cache's write that also absorbs the queries.
struct AbsorbArguments {
  head_linear::Arguments gemm;
  WriteArguments write;
  uint32_t gemm_columns;  ///< Of the grid.
  uint32_t token_blocks;  ///< That a LatentWriter has for each token.
};

}  // namespace sluice::device::cache
