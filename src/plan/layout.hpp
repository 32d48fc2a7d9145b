#pragma once

// How tensors lie in memory.

#include "plan/operand_table.hpp"

namespace sluice {

/// Throws unless a tensor of the right type and shape is on `device`, and lies as its row says.
void check_layout(const OperandRow& row, const TensorView& view, Device device, bool is_written);

/// Whether two views of one type have the same elements in the same order.
bool is_same_view(const TensorView& first, const TensorView& second);

/// Bytes between neighbours along an axis. An axis of one element may have any stride, so it gets
/// one that TMA takes.
inline int64_t pitch_of(const TensorView& view, int axis) {
  return view.shape[axis] > 1 ? byte_size(view.dtype, view.strides[axis]) : 16;
}

}  // namespace sluice
