#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

/// How logits become the weights of the chosen experts.
enum class Scoring : uint8_t {
  SoftmaxThenTopK,  ///< A softmax over all experts, as in Qwen and Mixtral.
  TopKThenSoftmax,  ///< A softmax over the chosen ones, as in gpt-oss.
  Sigmoid,          ///< Of each logit, as in DeepSeek-V3.
};

struct RoutingSpec {
  int64_t experts = 0;  ///< At most 1024.
  int64_t top_k = 0;    ///< At most 32.
  Scoring scoring = Scoring::SoftmaxThenTopK;
  /// Divides a token's weights by their sum.
  bool renormalize = false;
  /// Experts form up to 32 equal runs, and only those of the `top_groups` best can be chosen. A
  /// group counts as its best expert or, with Sigmoid, as the sum of its best two.
  int64_t groups = 1;
  int64_t top_groups = 1;
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// So many more experts, numbered from `experts` on, take every token with a weight of 1. A
  /// MoePlan then runs them with the routed ones. With top_k, at most 32.
  int64_t shared_experts = 0;
  /// Their weight is instead the sigmoid of one more logit, the last.
  bool gates_shared = false;

  bool operator==(const RoutingSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct RoutingOperands {
  TensorView logits{};
  TensorView selection_bias{};
  TensorView ids{};
  TensorView weights{};
  float scale = 1;
};

/// Chooses each token's experts. Ties go to the lower index and NaN ranks last, so a token's ids
/// are always distinct experts. It is batch-invariant.
class RoutingPlan : public Plan<RoutingSpec, RoutingOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
