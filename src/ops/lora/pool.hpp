#pragma once

// What the two LoRA plans share: the pool's limits, and which adapter a token has.

#include "ops/lora/kernels/arguments.cuh"
#include "plan/operand_table.hpp"

namespace sluice::lora {

/// A grid has a window for each index along z.
constexpr int64_t kMostTokens = 1 << 20;

void check_pool(int64_t rank, DType dtype);

OperandRow adapters_row(const TensorView& adapters);
OperandRow ranks_row(const TensorView& ranks);

device::lora::Assignment assignment_of(const TensorView& adapters, const TensorView& ranks,
                                       int64_t slots, int64_t pool_rank,
                                       device::FaultRecord* faults);
device::lora::Shrunk shrunk_of(const TensorView& view);

/// A token with none has a rank of 0.
struct Adapter {
  int64_t slot = 0;
  int64_t rank = 0;
};

/// From host memory. It reports a fault if the assignment has a record.
Adapter adapter_of(const device::lora::Assignment& assignment, int64_t token);

/// The start of the run along a tensor's last axis that those indices select.
void* run_at(const TensorView& view, std::initializer_list<int64_t> indices);
/// So many values of such a run, on the host.
std::vector<double> read_run(const TensorView& view, std::initializer_list<int64_t> indices,
                             int64_t count);

}  // namespace sluice::lora
