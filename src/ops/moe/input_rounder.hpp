#pragma once

#include "ops/quantize/quantizer.hpp"
#include "sluice/ops/grouped.hpp"

namespace sluice {

/// Quantises a GEMM's rows ahead of it, in a launch of their own. NVFP4 rows become bf16, which
/// holds them with scales beyond e4m3's range.
class InputRounder {
 public:
  InputRounder(const QuantizeSpec& spec, KernelList& kernels);

  /// Rounds the first rows of the GEMM's input into `room`, and makes that its input.
  void launch(Launches& launches, const MatrixView& room, int64_t rows,
              GroupedOperands& operands) const;

 private:
  std::optional<Quantizer> quantizer_;
  KernelId to_fp4_{};
};

}  // namespace sluice
