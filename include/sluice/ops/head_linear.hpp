#pragma once

#include <optional>

#include "sluice/formats/matrix.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct HeadLinearSpec {
  WeightFormat format = WeightFormat::BF16;
  int64_t heads = 0;
  int64_t input_dim = 0;  ///< Both are multiples of 8, up to 512.
  int64_t output_dim = 0;
  /// A head's matrix is [input_dim, output_dim], as for absorbing. Otherwise it is [output_dim,
  /// input_dim], as in a linear layer.
  bool transposed = false;
  /// The weight has so many rows for each head, by default only its matrix's. The matrix starts at
  /// `first_row` among them.
  std::optional<int64_t> head_rows{};
  int64_t first_row = 0;
  DType dtype = DType::BF16;  ///< Of inputs and outputs: bf16 or f16.

  bool operator==(const HeadLinearSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct HeadLinearOperands {
  TensorView input{};
  MatrixView weight{};
  TensorView output{};
};

/// A small GEMM for each head, with a part of one weight that is read as its checkpoint stores it.
/// With MLA's `kv_b_proj` it absorbs queries and expands outputs. It is batch-invariant.
class HeadLinearPlan : public Plan<HeadLinearSpec, HeadLinearOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
