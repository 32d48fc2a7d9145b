#pragma once

#include <optional>

#include "ops/dequantize/dequantizer.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// Rewrites an input that the product cannot read as it is: one in NVFP4 or MXFP8 becomes bf16,
/// short of its global scale, and one for a weight with act-order gets that order.
class Staging {
 public:
  /// None if the spec needs no staging.
  static std::vector<BuiltinKernel> kernels(const WeightSpec& spec);

  Staging(const Stream& stream, const LinearSpec& spec);

  /// Enqueues the work, and returns the rows of the workspace that it writes.
  TensorView launch(cuda::Submission& submission, const LinearOperands& operands) const;

 private:
  TensorView workspace_;
  std::optional<Dequantizer> dequantizer_;
  CUfunction reorder_ = nullptr;
};

}  // namespace sluice
