#pragma once

#include "matmul/kernels/arguments.cuh"
#include "matmul/kernels/tiling.cuh"
#include "runtime/cuda/submission.hpp"

namespace sluice::matmul {

/// Cuts [rows, n] into tiles for `blocks` blocks, so that the last to finish does so soonest.
device::DenseWork dense_work(const device::Tiling& tiling, int rows, int n, int blocks);

/// A loaded kernel, ready for weights of one shape.
struct Product {
  Product(cuda::ContextState& context, const device::Tiling& tiling, CUfunction kernel, int n,
          int k);

  /// The operands have been checked, and have at least one row. `bias` may be unset.
  void launch(const cuda::Submission& submission, const TensorView& input,
              const device::PackedMatrix& weight, const TensorView& bias,
              const TensorView& output) const;

  device::Tiling tiling;
  CUfunction kernel;
  int threads;
  device::Pacing pacing;
};

}  // namespace sluice::matmul
