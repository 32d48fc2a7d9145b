#pragma once

#include <span>

#include "collectives/transport.hpp"

namespace sluice::collectives {

/// Writes all ranks' outputs from their calls, which agree and are on the host. Floats are reduced
/// in fp64 and rounded once.
void run_reference(std::span<const Collective> by_rank);

}  // namespace sluice::collectives
