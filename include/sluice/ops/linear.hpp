#pragma once

#include <optional>
#include <string>

#include "sluice/ops/pack.hpp"
#include "sluice/runtime/device.hpp"

namespace sluice {

namespace detail {
struct LinearState;
}

/// Of a gate g and its partner u.
enum class GateFunction : uint8_t {
  SwiGLU,         ///< g sigmoid(g) u
  GeGLU,          ///< gelu(g) u, by the error function.
  GeGLUTanh,      ///< The same by the tanh approximation.
  ClampedSwiGLU,  ///< g sigmoid(1.702 g) (u + 1), after g is cut to the limit and u to +-limit.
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
  std::optional<DType> output{};
  /// For a weight that was packed with gating; by default SwiGLU.
  std::optional<Gate> gate{};
  /// Uses only the kernels that run on every card: not Hopper's, and not cuBLASLt.
  bool portable = false;
  /// Each row of the input first passes through an RMS norm, as in an RmsNormPlan. For a weight
  /// that takes bf16 or f16.
  bool normalizes = false;

  bool operator==(const LinearSpec&) const = default;
};

struct LinearOperands {
  /// [M, K], M at most max_rows. Each row starts on a 16-byte boundary.
  TensorView input{};
  /// In its place, for a weight packed for e4m3 or e2m1: [M, K] in the weight's format. FP8 and
  /// FP8Block have rows aligned as above, and f32 scales: one, one a row, or [M, ceil(K/128)]. Only
  /// NVFP4 has a global scale, which may be on the host.
  MatrixView quantized_input{};
  PackedWeight weight;
  /// [N] in bf16, f16 or f32, in the order that the weight's rows had. Optional.
  TensorView bias{};
  /// Of the output's type and shape. It may be the output itself. Optional.
  TensorView residual{};
  /// [M, N], or [M, N/2] with gating, with any row stride. It overlaps no other operand.
  TensorView output{};
  float alpha = 1;
  float beta = 1;  ///< With 0 the residual is not read.
  /// With a spec that normalizes: [K] in the input's type. Left out, it is all ones.
  TensorView norm_weight{};
  /// Receives the normalised rows, which are aligned as the input's. Optional.
  TensorView normalized{};
  float norm_epsilon = 1e-6F;
  float norm_offset = 0;  ///< Added to norm_weight.
};

/// output = gate(alpha * input * weight^T + bias) + beta * residual, for every weight of one spec
/// and any number of rows up to the maximum. docs/linear.md has the error bound and the limits.
class LinearPlan : public detail::Handle<const detail::LinearState> {
 public:
  /// Checks the spec, and compiles or loads its kernels.
  LinearPlan(const Stream& stream, const LinearSpec& spec);

  /// Fills the compiler's cache with all that such a plan, and packing its weights, would compile
  /// on that device. It needs no GPU.
  static void precompile(const LinearSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const LinearOperands& operands) const;

  [[nodiscard]] const LinearSpec& spec() const;

  /// Names the kernel that serves this many rows, for people to read.
  [[nodiscard]] std::string describe(int64_t rows) const;
};

}  // namespace sluice
