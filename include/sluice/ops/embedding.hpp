#pragma once

#include "sluice/formats/matrix.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct EmbeddingSpec {
  WeightFormat format = WeightFormat::BF16;  ///< The table's.
  DType output = DType::BF16;                ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const EmbeddingSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct EmbeddingOperands {
  MatrixView table{};
  TensorView ids{};
  TensorView output{};
};

/// Row i of the output is row ids[i] of the table as dequantize() gives it, or zeros for an id of
/// -1. Any other id that is not from 0 to N - 1 gives zeros too, and is a fault.
///
/// Faults. RowIndex: that row of the output is zeros.
class EmbeddingPlan : public Plan<EmbeddingSpec, EmbeddingOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
