#pragma once

#include "sluice/ops/linear.hpp"
#include "sluice/ops/routing.hpp"

namespace sluice {

struct MoeSpec {
  /// [2 * inner, hidden] for each of up to 1024 experts, packed with gating. For ReLU2 it is
  /// [inner, hidden], with no gating.
  BankSpec gate_up{};
  /// [hidden, inner]. Its format may be another.
  BankSpec down{};
  int64_t top_k = 0;  ///< At most 32.
  int64_t max_tokens = 0;
  Gate gate{};
  /// Of the input and the output: bf16 or f16. By default what the banks were packed for, or bf16
  /// if both take quantised rows. For such a bank the plan quantises them itself.
  std::optional<DType> dtype{};
  /// Uses only the kernels that run on every GPU.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// The sum takes in `shared_output`, which the caller's shared expert has made.
  bool shared_expert = false;
  /// A token's output has the same bits whatever the other tokens and their routes are, however
  /// many there are, and whatever max_tokens is.
  bool batch_invariant = false;
  /// The caller has quantised the input, as an RmsNormPlan can. For a gate_up bank that takes FP8
  /// or blockwise FP8.
  bool quantized_input = false;
  /// The gate writes e4m3 under the operand `inner_scale`. For a down bank that takes FP8.
  bool given_inner_scale = false;
  /// The plan chooses the routes itself, from `router_logits`. Its top_k and shared experts add up
  /// to the top_k here.
  std::optional<RoutingSpec> routing{};

  bool operator==(const MoeSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct MoeOperands {
  TensorView input{};
  TensorView ids{};
  TensorView weights{};
  PackedBank gate_up{nullptr};
  PackedBank down{nullptr};
  TensorView gate_up_alphas{};
  TensorView down_alphas{};
  TensorView gate_up_bias{};
  TensorView down_bias{};
  TensorView gate_up_input_scale{};
  TensorView down_input_scale{};
  TensorView residual{};
  TensorView output{};
  TensorView shared_output{};
  TensorView shared_gate{};
  MatrixView quantized_input{};
  std::optional<float> inner_scale{};
  TensorView router_logits{};
  TensorView selection_bias{};
  float routing_scale = 1;
};

/// A whole mixture-of-experts layer, from routes or from a router's logits. For each token,
///   output = residual + the sum over j of weights[j] * down[ids[j]](gate(gate_up[ids[j]](input)))
/// and, with a shared expert, + sigmoid(shared_gate . input) * shared_output.
/// One captured call serves all routes. docs/moe.md has the roundings and the limits.
class MoePlan : public Plan<MoeSpec, MoeOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
