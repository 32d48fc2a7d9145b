#pragma once

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice {

namespace detail {
struct RoutingState;
}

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

  bool operator==(const RoutingSpec&) const = default;
};

struct RoutingOperands {
  /// [tokens, experts], with any row stride.
  TensorView logits{};
  /// [experts] in bf16, f16 or f32. It is added to the scores for choosing, and is no part of the
  /// weights. Optional.
  TensorView selection_bias{};
  /// Written: contiguous [tokens, top_k] of i32 or u32, the best first.
  TensorView ids{};
  /// Written: contiguous f32 [tokens, top_k].
  TensorView weights{};
  /// Multiplies the weights, last.
  float scale = 1;
};

/// Chooses each token's experts. Ties go to the lower index and NaN ranks last, so a token's ids
/// are always distinct experts.
class RoutingPlan : public detail::Handle<const detail::RoutingState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  RoutingPlan(const Stream& stream, const RoutingSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const RoutingSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const RoutingOperands& operands) const;

  [[nodiscard]] const RoutingSpec& spec() const;
};

}  // namespace sluice
