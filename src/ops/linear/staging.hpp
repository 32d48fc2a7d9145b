#pragma once

#include "gemm/kernels/tiling.cuh"
#include "ops/dequantize/dequantizer.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

/// Rewrites an input that the GEMM cannot read as it is: one in NVFP4 or MXFP8 becomes bf16, short
/// of its global scale, and one for a weight with act-order gets that order. For a block-scaled
/// tiling, codes and scales are only moved.
class Staging {
 public:
  static bool is_needed(const WeightSpec& spec);

  Staging(const WeightSpec& spec, const device::Tiling& tiling, KernelList& kernels);

  TensorView workspace(Carver& carver, int64_t rows) const;

  /// `input` is that of the operands, or its norm.
  void launch(Launches& launches, const TensorView& input, const LinearOperands& operands,
              const TensorView& staged) const;

 private:
  WeightSpec spec_;
  int placed_bytes_;  ///< Of a chunk, or 0 unless the tiling is block-scaled.
  std::optional<Dequantizer> dequantizer_;
  KernelId kernel_{};
};

}  // namespace sluice
