#pragma once

#include "gemm/gemm.hpp"
#include "ops/moe/kernels/token_arguments.cuh"
#include "ops/moe/workspace.hpp"

namespace sluice {

/// A whole layer for one token in two launches, with its routing and its weighted sum.
class OneTokenLayer {
 public:
  /// Of the gate/up GEMM, then of the down GEMM.
  using Tilings = std::array<device::Tiling, 2>;

  /// Those that each GEMM could have, the fastest first. None if the spec needs the grouped GEMMs.
  static std::array<std::vector<device::Tiling>, 2> candidates(const MoeSpec& spec,
                                                               const DeviceProperties& device);
  static std::optional<Tilings> choose_tilings(const MoeSpec& spec, const DeviceProperties& device);

  OneTokenLayer(const MoeSpec& spec, const Tilings& tilings, KernelList& kernels);

  [[nodiscard]] std::string describe() const;
  /// `common` has all but the GEMM's own arguments.
  void launch(const MoeOperands& operands, const MoeWorkspace& workspace,
              const device::TokenArguments& common, Launches& launches) const;

 private:
  MoeSpec spec_;
  Tilings tilings_;
  std::array<KernelId, 2> kernels_;
};

/// For tests: what a plan's `execute` does had it chosen these, or with none the grouped GEMMs.
void execute_with_tilings(const Stream& stream, const MoeSpec& spec,
                          const std::optional<OneTokenLayer::Tilings>& tilings,
                          const MoeOperands& operands);

}  // namespace sluice
