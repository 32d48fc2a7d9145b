#pragma once

#include "attention/core_spec.hpp"
#include "device/faults.cuh"

namespace sluice::attention {

/// Writes the fp64 result for valid operands on the host.
void reference(const CoreSpec& spec, const AttentionOperands& operands,
               device::FaultRecord* status);

struct Deviation {
  /// Of the bound in docs/attention.md. Infinite where only one side is a NaN.
  double worst_share_of_bound = 0;
  int64_t token = 0;
  int64_t head = 0;
};

/// Compares the output and lse of valid operands on the host with fp64.
Deviation deviation(const CoreSpec& spec, const AttentionOperands& operands);

}  // namespace sluice::attention
