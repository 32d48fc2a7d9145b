#pragma once

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

struct MatmulSpec {
  DType input = DType::BF16;  ///< bf16, f16 or f32.
  /// f32, or by default the input's type.
  std::optional<DType> output{};
  int64_t max_batch = 1;
  int64_t max_rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;

  bool operator==(const MatmulSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct MatmulOperands {
  TensorView a{};
  TensorView b{};
  TensorView residual{};
  TensorView output{};
  float alpha = 1;
  float beta = 1;
};

/// output = alpha * a * b + beta * residual, for strided batches of plain matrices, by cuBLASLt
/// with sums in fp32. Neither side is packed, so both may change from call to call.
class MatmulPlan : public Plan<MatmulSpec, MatmulOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
