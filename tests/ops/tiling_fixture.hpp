#pragma once

// The GEMM kernels that the scheduler can come up with, found by sweeping it over many specs.

#include "ops/grouped/bank_gemm.hpp"

namespace sluice::test {

struct GemmKernel {
  device::Tiling tiling;
  /// Of a GEMM that it was offered for. A dense one has only `linear`.
  std::shared_ptr<const BankGemmSpec> spec;
  int kind;  ///< Its weight's place in all_weight_kinds().
  bool is_chosen;
};

/// Prints all that selects the kernel but its epilogue.
std::ostream& operator<<(std::ostream& out, const GemmKernel& kernel);

/// Each pair of tiling and kind of weight once: dense and grouped, tuned and portable.
std::vector<GemmKernel> offered_kernels(const DeviceProperties& device);

/// One for each main loop, loader and number of warps that only batch-invariant plans are offered.
std::vector<GemmKernel> invariant_kernels(const DeviceProperties& device);

/// Few of them that, for each main loop, have every two values of a tiling's parameters together
/// that any has. Chosen kernels are preferred, and the seed decides among the rest.
std::vector<GemmKernel> pairwise_cover(const std::vector<GemmKernel>& kernels, uint64_t seed);

}  // namespace sluice::test
