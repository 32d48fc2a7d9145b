#pragma once

#include "gemm/kernels/groups.cuh"
#include "sluice/ops/grouped.hpp"

namespace sluice {

/// One group after another through the linear reference. All is on the host, and has been checked.
void grouped_reference(const device::Routes& routes, const GroupedOperands& operands,
                       const Gate& gate);

}  // namespace sluice
