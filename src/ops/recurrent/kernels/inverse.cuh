#pragma once

// T = (I + A)^-1 for a chunk's strictly lower A, on tensor cores. With unit keys no entry of A or
// of T, nor of the inverse of any block on the diagonal, exceeds beta. So f16 holds them all, where
// a power series of A would overflow.

#include "ops/recurrent/kernels/tiles.cuh"

namespace sluice::device::recurrent {

/// Of one block on the diagonal. Inverses of blocks of 2, 4 and 8 are joined: T <- T - T A T, with
/// the part of A that lies between them.
__forceinline__ void invert_block(float (&block)[8]) {
  const auto parting = [](int i) {
    return Fragment::row(i / 2) ^ (Fragment::column(i / 2) + i % 2);
  };
  const Fragment transposed = Fragment::of<F16>(block).transposed();
#pragma unroll
  for (int i = 0; i < 8; ++i) block[i] = parting(i) == 0 ? 1 : parting(i) == 1 ? -block[i] : 0;
#pragma unroll
  for (int half = 2; half < 16; half *= 2) {
    Fragment between;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      between.words[i] = parting(2 * i) / half == 1 ? transposed.words[i] : 0;
    const Fragment inverse = Fragment::of<F16>(block);
    float left[8] = {};
    add_product<F16>(left, inverse.words, between);
    add_product<F16>(block, Fragment::of<F16>(left, -1).words, inverse.transposed());
  }
}

/// By a whole block of four warps, in place on each one's blocks of Products. `tile` is scratch.
__forceinline__ void invert(float (&blocks)[4][8], int warp, uint32_t tile) {
  invert_block(blocks[0]);
  Fragment own[4];
#pragma unroll
  for (int d = 0; d < 4; ++d) {
    own[d] = Fragment::of<F16>(blocks[d]);
    if (d <= warp) own[d].store(tile, warp, warp - d);
  }
  __syncthreads();
  // T (I + A) = I gives each block of a row from those to its right.
#pragma unroll
  for (int d = 1; d < 4; ++d) {
    if (d > warp) break;
    float sums[8] = {};
#pragma unroll
    for (int right = 0; right < d; ++right)
      add_product<F16>(sums, own[right].words,
                       Fragment::load_transposed(tile, warp - right, warp - d));
#pragma unroll
    for (float& value : blocks[d]) value = 0;
    add_product<F16>(blocks[d], Fragment::of<F16>(sums, -1).words,
                     Fragment::load_transposed(tile, warp - d, warp - d));
    own[d] = Fragment::of<F16>(blocks[d]);
  }
}

}  // namespace sluice::device::recurrent
