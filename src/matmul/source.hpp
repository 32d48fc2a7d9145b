#pragma once

#include <string>

#include "jit/builtin.hpp"
#include "matmul/kernels/tiling.cuh"
#include "sluice/formats/matrix.hpp"

namespace sluice::matmul {

struct ProductTypes {
  WeightFormat weight;
  DType input;
  DType output;
};

/// The device-side type that decodes this format.
std::string decoder_type(WeightFormat weight, DType input);

/// N and K are arguments, so every shape that chooses this tiling shares the kernel.
BuiltinKernel product_kernel(const device::Tiling& tiling, const ProductTypes& types);

}  // namespace sluice::matmul
