#pragma once

#include "sluice/ops/routing.hpp"

namespace sluice {

/// In fp64. The operands are on the host, and have been checked.
void routing_reference(const RoutingSpec& spec, const RoutingOperands& operands);

}  // namespace sluice
