#pragma once

// What RecurrentPlan and CausalConvPlan share of their operands.

#include "core/fail.hpp"
#include "ops/recurrent/kernels/arguments.cuh"
#include "plan/operand_table.hpp"
#include "runtime/vectors.hpp"
#include "sluice/ops/recurrent.hpp"

namespace sluice::recurrent {

using device::recurrent::Batch;

constexpr int64_t kMostBatch = 4096;
constexpr int64_t kMostTokens = 1 << 24;
constexpr int64_t kMostConvWidth = 8;

/// Adds the rows that say where each sequence's tokens and states are.
OperandTable with_batch(const auto& o, OperandTable table) {
  table.insert(
      table.end(),
      {reads("slots", o.slots, "index[batch]",
             "Where each sequence's state is left, or -1 for padding, whose rows become zeros."),
       reads("initial_slots", o.initial_slots, "index[batch] | none",
             "Where it starts from, or -1 for zeros. Left out, it continues from `slots`."),
       reads("snapshot_slots", o.snapshot_slots, "index[tokens] | none",
             "Another slot for the state after each token, or -1."),
       reads("query_starts", o.query_starts, "index[batch + 1] | none",
             "Left out, the sequences have equal shares of the tokens.")});
  return table;
}

/// Of one sequence.
int64_t most_tokens(const auto& o, std::optional<int64_t> promised = {}) {
  const int64_t tokens = o.input.shape[0];
  if (o.query_starts.is_set()) return std::min(tokens, promised.value_or(tokens));
  return tokens / std::max<int64_t>(o.slots.shape[0], 1);
}

Batch batch_of(const auto& o, device::FaultRecord* faults, std::optional<int64_t> promised = {}) {
  return {.query_starts = static_cast<const uint32_t*>(o.query_starts.data),
          .slots = static_cast<const int*>(o.slots.data),
          .initial_slots =
              static_cast<const int*>((o.initial_slots.is_set() ? o.initial_slots : o.slots).data),
          .snapshot_slots = static_cast<const int*>(o.snapshot_slots.data),
          .size = static_cast<int>(o.slots.shape[0]),
          .tokens = static_cast<int>(o.input.shape[0]),
          .most_tokens = static_cast<uint32_t>(most_tokens(o, promised)),
          .pool = static_cast<uint32_t>(o.state.shape[0]),
          .status = faults};
}

inline device::recurrent::Rows rows_of(const TensorView& view) {
  return {static_cast<uint16_t*>(view.data), view.is_set() ? view.strides[view.rank() - 2] : 0};
}

inline device::recurrent::Floats floats_of(const TensorView& view) {
  return {view.data, view.rank() == 2 ? view.strides[0] : 0, float_type(view.dtype)};
}

inline device::recurrent::Conv conv_of(const TensorView& weight, const TensorView& bias,
                                       const TensorView& state) {
  return {floats_of(weight), floats_of(bias), rows_of(state),
          state.is_set() ? state.strides[0] : 0};
}

inline device::recurrent::Shape shape_of(const RecurrentSpec& spec) {
  return {device::recurrent::Rule(spec.rule), static_cast<int>(spec.key_dim),
          static_cast<int>(spec.value_dim),   static_cast<int>(spec.heads / spec.key_heads),
          static_cast<int>(spec.conv_width),  device::recurrent::Norm(spec.norm)};
}

/// All but the workspace.
device::recurrent::Arguments arguments_of(const RecurrentSpec& spec, const RecurrentOperands& o,
                                          device::FaultRecord* faults);

}  // namespace sluice::recurrent
