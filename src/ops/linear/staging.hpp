#pragma once

#include "ops/dequantize/dequantizer.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// Rewrites an input that the GEMM cannot read as it is: one in NVFP4 or MXFP8 becomes bf16, short
/// of its global scale, and one for a weight with act-order gets that order.
class Staging {
 public:
  static bool is_needed(const WeightSpec& spec);

  Staging(const WeightSpec& spec, KernelList& kernels);

  /// `input` is that of the operands, or its norm.
  void launch(Launches& launches, const TensorView& input, const LinearOperands& operands,
              const TensorView& staged) const;

 private:
  std::optional<Dequantizer> dequantizer_;
  KernelId reorder_{};
};

}  // namespace sluice
