#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct SampleSpec {
  int64_t vocabulary = 0;      ///< At most 2^22.
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const SampleSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct SampleOperands {
  TensorView logits{};
  TensorView seeds{};
  TensorView temperature{};
  TensorView top_k{};
  TensorView top_p{};
  TensorView tokens{};
};

/// Draws a token for each row from softmax(logits / temperature), within its top-k and top-p. A
/// greedy row takes its first largest logit. A draw depends on nothing but its own row and seed.
///
/// Faults. NoDistribution: that row took its first largest logit, or token 0.
class SamplePlan : public Plan<SampleSpec, SampleOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
