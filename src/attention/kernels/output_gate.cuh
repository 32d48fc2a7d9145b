#pragma once

// The output gate: a sigmoid or softplus that multiplies each output, or each head, before it is
// rounded. Split-KV partial sums are not gated, only their total.

#include "attention/kernels/shared_storage.cuh"
#include "device/activations.cuh"

namespace sluice::device::attention {

template <Gate kGate>
float gate_factor(float argument) {
  return kGate == Gate::Sigmoid ? sigmoid(argument) : softplus(argument);
}

/// A row that is not in the work gets the gates of one that is, so that loads need no predicate.
inline const uint8_t* gates_of(const Arguments& arguments, const Work& work, Row row) {
  const Gates& gates = arguments.gates;
  return gates.data + (work.first_token + min(row.token, work.tokens - 1)) * gates.token_pitch +
         (work.first_head + min(row.head, work.heads - 1)) * gates.head_pitch;
}

/// By a producer warp, a whole main loop before the consumers read them.
template <Tiling kTiling>
void prefetch_gates(const Arguments& arguments, const Work& work) {
  constexpr int kLineValues = 64;
  constexpr int kLines = kTiling.gate_per_head ? 1 : divide_up(kTiling.value_dim, kLineValues);
#pragma unroll 1
  for (int i = lane_index(); i < work.tokens * arguments.pack * kLines; i += kWarpSize) {
    const int column = min(i % kLines * kLineValues, arguments.dims[1] - 1);
    const uint8_t* line = gates_of(arguments, work, Row(arguments, i / kLines)) + 2 * column;
    kTiling.decodes ? prefetch_to_l1(line) : prefetch_to_l2(line);
  }
}

}  // namespace sluice::device::attention
