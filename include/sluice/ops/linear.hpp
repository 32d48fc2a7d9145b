#pragma once

#include <optional>
#include <string>

#include "sluice/ops/pack.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

/// Of a gate g and its partner u, in a weight that was packed with gating.
enum class GateFunction : uint8_t {
  SwiGLU,         ///< g sigmoid(g) u
  GeGLU,          ///< gelu(g) u, by the error function.
  GeGLUTanh,      ///< The same by the tanh approximation.
  ClampedSwiGLU,  ///< g sigmoid(1.702 g) (u + 1), after g is cut to the limit and u to +-limit.
  ReLU2,          ///< max(u, 0)^2. It alone is for a weight with no gating, and keeps its width.
};

struct Gate {
  GateFunction function = GateFunction::SwiGLU;
  float limit = 7;

  bool operator==(const Gate&) const = default;
};

struct LinearSpec {
  WeightSpec weight{};
  int64_t max_rows = 0;
  /// f32, or by default the weight's activation type. With quantised inputs bf16, f16 or f32.
  /// With a gate also e4m3, which the next GEMM can read as FP8 with the scale `output_scale`.
  std::optional<DType> output{};
  /// By default SwiGLU for a weight that was packed with gating, and else none.
  std::optional<Gate> gate{};
  /// Uses only the kernels that run on every GPU: not Hopper's, and not cuBLASLt.
  bool portable = false;
  /// Each row of the input first passes through an RMS norm, as in an RmsNormPlan. For a weight
  /// that takes bf16 or f16.
  bool normalizes = false;
  /// Unless 0, in place of a gate: each x becomes soft_cap * tanh(x / soft_cap).
  float soft_cap = 0;
  /// A row's output has the same bits whatever the other rows are, however many there are, and
  /// whatever max_rows is. It never uses cuBLASLt.
  bool batch_invariant = false;

  bool operator==(const LinearSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LinearOperands {
  TensorView input{};
  MatrixView quantized_input{};
  PackedWeight weight{nullptr};
  TensorView bias{};
  TensorView residual{};
  TensorView output{};
  float alpha = 1;
  float beta = 1;
  TensorView norm_weight{};
  TensorView normalized{};
  float norm_epsilon = 1e-6F;
  float norm_offset = 0;
  std::optional<float> output_scale{};
};

/// output = gate(alpha * input * weight^T + bias) + beta * residual, for every weight of one spec
/// and any number of rows up to the maximum. docs/linear.md has the error bound and the limits.
class LinearPlan : public Plan<LinearSpec, LinearOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
