#pragma once

#include "gemm/gemm.hpp"
#include "ops/linear/library_path.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear/staging.hpp"
#include "sluice/ops/rms_norm.hpp"

namespace sluice {

/// The norm that a spec puts before its GEMM, writing to `rows`.
RmsNormSpec norm_spec(const LinearSpec& spec);
RmsNormOperands norm_operands(const LinearOperands& operands, const TensorView& rows);

/// A LinearPlan's work on a GPU: any norm, any staging, and then our GEMM or cuBLASLt's. On Hopper
/// the norm of one row is fused into the GEMM.
class LinearLauncher {
 public:
  struct Workspace {
    TensorView normalized{};
    TensorView staged{};
    LibraryPath::Workspace library{};
  };

  LinearLauncher(const LinearSpec& spec, KernelList& kernels);
  /// See execute_with_tiling.
  LinearLauncher(const LinearSpec& spec, KernelList& kernels, const device::Tiling& tiling,
                 int sms);

  void prepare(const LinearSpec& spec, detail::PlanCore& plan);
  Workspace workspace(const LinearSpec& spec, Carver& carver, int64_t rows) const;
  [[nodiscard]] std::string describe(const LinearSpec& spec, int64_t rows) const;
  void launch(const LinearSpec& spec, const LinearOperands& operands, Launches& launches) const;

 private:
  [[nodiscard]] const gemm::Gemm& gemm_for(int64_t rows) const;

  std::optional<gemm::Gemm> fused_;
  std::optional<KernelId> norm_;
  std::optional<Staging> staging_;
  std::vector<std::pair<int64_t, gemm::Gemm>> gemms_;  ///< Each with its most rows, ascending.
  std::optional<LibraryPath> library_;
};

}  // namespace sluice
