#pragma once

#include "sluice/ops/moe.hpp"

namespace sluice {

void validate(const MoeSpec& spec);

/// Throws unless a plan of this spec, on this device, can run them.
void validate(const MoeSpec& spec, Device device, const MoeOperands& operands);

/// Of the input, the output and all rows between.
DType row_type(const MoeSpec& spec);

}  // namespace sluice
