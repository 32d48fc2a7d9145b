#pragma once

#include <optional>
#include <string>

#include "sluice/ops/pack.hpp"
#include "sluice/runtime/device.hpp"

namespace sluice {

namespace detail {
struct LinearState;
}

struct LinearSpec {
  WeightSpec weight{};
  int64_t max_rows = 0;
  /// f32, or by default the weight's activation type.
  std::optional<DType> output{};
  /// Uses the kernels for other cards, even on Hopper.
  bool portable = false;

  bool operator==(const LinearSpec&) const = default;
};

struct LinearOperands {
  /// [M, K], M at most max_rows. Each row starts on a 16-byte boundary.
  TensorView input{};
  PackedWeight weight;
  /// [N], of the input's type or f32. Optional.
  TensorView bias{};
  /// [M, N], with any row stride. It overlaps no other operand.
  TensorView output{};
};

/// output = input * weight^T + bias, for every weight of one spec and any number of rows up to the
/// maximum. docs/linear.md has the error bound and the limits.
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
