#pragma once

// LoRA with an adapter for each token. Its two GEMMs are two plans, so that the first can run
// beside the base GEMM. docs/lora.md has the error bounds.

#include <optional>
#include <vector>

#include "sluice/ops/linear.hpp"

namespace sluice {

struct LoraShrinkSpec {
  int64_t k = 0;              ///< A multiple of 8.
  int64_t rank = 0;           ///< The largest in the pool: a multiple of 8, up to 128.
  int64_t parts = 1;          ///< Of a fused projection, such as 3 for Q, K and V. At most 8.
  DType dtype = DType::BF16;  ///< bf16 or f16.
  /// Uses only the kernels that run on every GPU, which split K over no cluster.
  bool portable = false;
  bool poll_faults = false;
  /// A token's bits depend on no other token, nor on their number. An expand's never do.
  bool batch_invariant = false;

  bool operator==(const LoraShrinkSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LoraShrinkOperands {
  TensorView input{};
  TensorView a{};
  TensorView scales{};
  TensorView adapters{};
  TensorView ranks{};
  TensorView output{};
};

/// output[t, part] = scales[s] * input[t] * a[s, part]^T, where s = adapters[t].
class LoraShrinkPlan : public Plan<LoraShrinkSpec, LoraShrinkOperands> {
 public:
  using Plan::Plan;
};

struct LoraExpandSpec {
  /// The columns of each part of the projection: multiples of 8, or of 16 if a gate pairs them.
  std::vector<int64_t> widths{};
  int64_t rank = 0;
  /// Applied to the sum, as in a GatePlan. Gates in halves need one part, or two of one width.
  std::optional<Gate> gate{};
  bool interleaved = false;
  DType dtype = DType::BF16;
  bool poll_faults = false;

  bool operator==(const LoraExpandSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LoraExpandOperands {
  TensorView input{};
  TensorView b{};
  TensorView adapters{};
  TensorView ranks{};
  TensorView base{};
  TensorView output{};
};

/// output[t] = gate(base[t] + input[t, part] * b[s]^T), where s = adapters[t] and each column takes
/// the input of its own part.
class LoraExpandPlan : public Plan<LoraExpandSpec, LoraExpandOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
