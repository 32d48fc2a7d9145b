#pragma once

#include "matmul/cublaslt.hpp"

namespace sluice::lt {

/// Given a residual in place and a beta of exactly 1, cuBLASLt on Hopper rounds the GEMM to 16 bits
/// and then adds, which rounds twice. With the next float it adds in fp32, and the error bound has
/// room for that 2^-23 of the residual.
inline void ensure_single_rounding(Product& product) {
  if (product.residual.data == product.output.data && product.beta == 1 &&
      product.output.dtype != DType::F32) {
    product.beta = 1 + 0x1p-23F;
  }
}

}  // namespace sluice::lt
