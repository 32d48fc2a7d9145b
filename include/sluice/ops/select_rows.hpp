#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct SelectRowsSpec {
  DType dtype = DType::BF16;  ///< Any whose elements are whole bytes.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const SelectRowsSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct SelectRowsOperands {
  TensorView input{};
  TensorView indices{};
  TensorView output{};
  int32_t index_offset = 0;
};

/// Row i of the output has the bits of row indices[i] + index_offset of the input, or zeros if
/// there is no such row. That is a fault, unless the index or the sum is -1.
///
/// Faults. RowIndex: that row of the output is zeros.
class SelectRowsPlan : public Plan<SelectRowsSpec, SelectRowsOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
