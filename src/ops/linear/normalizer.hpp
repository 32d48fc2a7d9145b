#pragma once

#include <optional>

#include "gemm/gemm.hpp"
#include "sluice/ops/linear.hpp"
#include "sluice/ops/rms_norm.hpp"

namespace sluice {

/// The norm before a product. On Hopper one row's is part of the product's kernel; otherwise it is
/// a launch of its own.
class Normalizer {
 public:
  /// For a valid spec that normalizes.
  Normalizer(const Stream& stream, const LinearSpec& spec);
  static void precompile(const LinearSpec& spec, const DeviceProperties& device);

  /// The product that includes the norm, if there is one.
  [[nodiscard]] const std::optional<gemm::Gemm>& fused() const { return fused_; }
  [[nodiscard]] static bool can_fuse(const LinearOperands& operands);
  [[nodiscard]] static device::InputNorm fused_arguments(const LinearOperands& operands);

  /// Enqueues the norm alone, and gives the rows that it writes.
  [[nodiscard]] TensorView execute(const Stream& stream, const LinearOperands& operands) const;

 private:
  RmsNormPlan norm_;
  TensorView rows_;
  std::optional<gemm::Gemm> fused_;
};

}  // namespace sluice
