#pragma once

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct SampleState;
}

struct SampleSpec {
  int64_t vocabulary = 0;      ///< At most 2^22.
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const SampleSpec&) const = default;
};

/// All are on the stream's device, and all but the logits are vectors with an element for each row.
struct SampleOperands {
  /// [M, vocabulary], M at most 65,535. Rows that start on 16-byte boundaries are faster. A NaN
  /// counts as -infinity, which is never drawn. A row with nothing else is a fault.
  TensorView logits{};
  /// u64 or i64: each row's generator, which starts from any number and moves on in every call.
  /// Left out, every row is greedy, and the next three are left out too.
  TensorView seeds{};
  /// f32; by default 1. A row is greedy unless it is positive.
  TensorView temperature{};
  /// i32: keeps the tokens that fewer than so many exceed. 0 or less keeps all, and 1 is greedy.
  TensorView top_k{};
  /// f32: of those, keeps the tokens that less than this share of their probability exceeds. 1
  /// keeps all, and a row is greedy unless it is positive.
  TensorView top_p{};
  /// i32 or u32: the result.
  TensorView tokens{};
};

/// Draws a token for each row from softmax(logits / temperature), within its top-k and top-p. A
/// greedy row takes its first largest logit. A draw depends on nothing but its own row and seed.
class SamplePlan : public detail::Handle<const detail::SampleState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  SamplePlan(const Stream& stream, const SampleSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const SampleSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const SampleOperands& operands) const;

  [[nodiscard]] const SampleSpec& spec() const;

  /// NoDistribution: that row took its first largest logit, or token 0.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
