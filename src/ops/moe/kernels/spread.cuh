#pragma once

// Copies each token to the rows of its slots, so that a GEMM need not gather them.

#include "device/sync.cuh"
#include "ops/moe/kernels/arguments.cuh"

namespace sluice::device {

template <class Unit, int kTopK>
void spread_part(const SpreadPart& part, int token, const int (&rows)[kTopK]) {
  const auto* source = static_cast<const Unit*>(part.tokens) + token * part.token_strides[0];
  for (int column = threadIdx.x; column < part.columns; column += kSpreadThreads) {
    const Unit unit = source[column * part.token_strides[1]];
    Unit* target = static_cast<Unit*>(part.slots) + column * part.slot_strides[1];
#pragma unroll
    for (const int row : rows) {
      if (row >= 0) target[row * part.slot_strides[0]] = unit;
    }
  }
}

/// A block takes one token.
template <int kTopK>
void spread_rows(const SpreadArguments& arguments) {
  pdl_launch_and_wait();
  int rows[kTopK];
#pragma unroll
  for (int j = 0; j < kTopK; ++j) rows[j] = arguments.places[blockIdx.x * kTopK + j];
  spread_part<uint4>(arguments.values, blockIdx.x, rows);
  spread_part<float>(arguments.scales, blockIdx.x, rows);
}

}  // namespace sluice::device
