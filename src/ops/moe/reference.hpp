#pragma once

#include "ops/moe/workspace.hpp"

namespace sluice {

/// Each step in fp64, rounded where the kernels round. All is on the host, and has been checked.
void moe_reference(const MoeSpec& spec, const MoeOperands& operands, const MoeWorkspace& workspace,
                   device::FaultRecord* status);

}  // namespace sluice
