#pragma once

// Whether a GEMM runs on sm_120's block-scaled mma.sync.

#include <optional>

#include "gemm/kernels/tiling.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice {

using device::BlockScaledMma;

/// On a real card, the first such plan of the process waits for agrees_with_portable().
BlockScaledMma block_scaled_mma(const LinearSpec& spec, const KernelList& kernels);

/// Whether small GEMMs of both formats give the portable kernel's bits. Their sums are exact.
bool agrees_with_portable(const Context& context, BlockScaledMma mma);

/// While it lives, the plans that this thread makes take that instruction where they can.
class ForcedBlockScaledMma {
 public:
  explicit ForcedBlockScaledMma(BlockScaledMma mma);
  ForcedBlockScaledMma(const ForcedBlockScaledMma&) = delete;
  ForcedBlockScaledMma& operator=(const ForcedBlockScaledMma&) = delete;
  ~ForcedBlockScaledMma();

 private:
  std::optional<BlockScaledMma> before_;
};

}  // namespace sluice
