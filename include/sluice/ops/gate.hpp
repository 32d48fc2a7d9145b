#pragma once

#include "sluice/ops/linear.hpp"

namespace sluice {

struct GateSpec {
  int64_t width = 0;  ///< Of the output. The input is twice as wide, except for ReLU2.
  Gate gate{};
  /// The gates are the input's even columns. Otherwise they are its first half.
  bool interleaved = false;
  DType dtype = DType::BF16;  ///< bf16, f16 or f32.

  bool operator==(const GateSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct GateOperands {
  TensorView input{};
  TensorView output{};
};

/// A gated activation on its own, as a LinearPlan's epilogue computes it.
class GatePlan : public Plan<GateSpec, GateOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
