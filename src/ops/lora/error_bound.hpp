#pragma once

// For tests and benchmarks: one token of a LoRA call is a linear layer, and has its error bound.
// All operands are host copies, and `base` is as it was before the call.

#include "sluice/ops/linear_check.hpp"
#include "sluice/ops/lora.hpp"

namespace sluice::lora {

/// The worst row is a token, and the worst column counts across the parts. Neither sets the norm.
LinearError check_shrink(const LoraShrinkSpec& spec, const LoraShrinkOperands& operands);
LinearError check_expand(const LoraExpandSpec& spec, const LoraExpandOperands& operands);

}  // namespace sluice::lora
