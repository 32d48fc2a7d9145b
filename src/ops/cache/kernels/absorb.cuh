#pragma once

// The write of a latent cache and the absorption of the queries, which need nothing of each other.
// The grid's first columns are the GEMM's, and the blocks of the others write.

#include "ops/cache/kernels/absorb_arguments.cuh"
#include "ops/cache/kernels/latent.cuh"
#include "ops/head_linear/kernels/gemm.cuh"

namespace sluice::device::cache {

template <class Writer, class Gemm>
void write_and_absorb(const AbsorbArguments& arguments) {
  static_assert(kThreads == head_linear::kWarps * kWarpSize);
  if (blockIdx.x < arguments.gemm_columns) return Gemm(arguments.gemm).run();
  const uint32_t block = (blockIdx.x - arguments.gemm_columns) * gridDim.y + blockIdx.y;
  const uint32_t token = block / arguments.token_blocks;
  if (token < arguments.gemm.tokens)
    Writer{arguments.write, token, block % arguments.token_blocks}.run();
}

}  // namespace sluice::device::cache
