#pragma once

#include "sluice/ops/linear.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct MoeState;
}

struct MoeSpec {
  /// [2 * inner, hidden] for each of up to 1024 experts, packed with gating.
  BankSpec gate_up{};
  /// [hidden, inner]. Its format may be another.
  BankSpec down{};
  int64_t top_k = 0;  ///< At most 32.
  int64_t max_tokens = 0;
  Gate gate{};
  /// Of the input and the output: bf16 or f16. By default what the banks were packed for, or bf16
  /// if both take quantised rows. For such a bank the plan quantises them itself.
  std::optional<DType> dtype{};
  /// Uses only the kernels that run on every card.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const MoeSpec&) const = default;
};

struct MoeOperands {
  /// [tokens, hidden]. Each row starts on a 16-byte boundary.
  TensorView input{};
  /// Contiguous [tokens, top_k] of i32, u32 or i64. -1 is an expert on another rank, and adds
  /// nothing. Nor does any other id that is not in the banks, which is a fault.
  TensorView ids{};
  /// Contiguous [tokens, top_k] of f32, bf16 or f16.
  TensorView weights{};
  PackedBank gate_up;
  PackedBank down;
  /// Each optional, and as in GroupedOperands.
  TensorView gate_up_alphas{};
  TensorView down_alphas{};
  TensorView gate_up_bias{};
  TensorView down_bias{};
  /// For a bank packed for e2m1: the global scale of its inputs, one positive f32 on the device.
  /// Block scales have no limits here, so it only shifts their grid: a factor, a divisor and none
  /// are equally accurate.
  TensorView gate_up_input_scale{};
  TensorView down_input_scale{};
  /// [tokens, hidden]. Optional.
  TensorView residual{};
  /// [tokens, hidden], with any row stride. It may be the input or the residual itself.
  TensorView output{};
};

/// A whole mixture-of-experts layer, from given routes. For each token,
///   output = residual + the sum over j of weights[j] * down[ids[j]](gate(gate_up[ids[j]](input)))
/// One captured call serves all routes. docs/moe.md has the roundings and the limits.
class MoePlan : public detail::Handle<const detail::MoeState> {
 public:
  /// Checks the spec, compiles or loads its kernels, and takes its workspace. It cannot be
  /// captured.
  MoePlan(const Stream& stream, const MoeSpec& spec);

  /// Fills the compiler's cache for that device, packing included. It needs no GPU.
  static void precompile(const MoeSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const MoeOperands& operands) const;

  [[nodiscard]] const MoeSpec& spec() const;
  [[nodiscard]] const Status& status() const;

  /// Names the two products' kernels for this many tokens, for people to read.
  [[nodiscard]] std::string describe(int64_t tokens) const;
};

}  // namespace sluice
