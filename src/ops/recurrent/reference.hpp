#pragma once

#include "device/faults.cuh"
#include "sluice/ops/recurrent.hpp"

namespace sluice::recurrent {

/// Token by token, in fp64.
void reference(const RecurrentSpec& spec, const RecurrentOperands& operands,
               device::FaultRecord* faults);
void reference(const CausalConvSpec& spec, const CausalConvOperands& operands,
               device::FaultRecord* faults);

}  // namespace sluice::recurrent
