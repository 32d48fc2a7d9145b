#pragma once

// What every plan has. docs/plans.md has the rules, and docs/reference.md each plan's operands.

#include <string>
#include <vector>

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
template <class Spec>
struct PlanState;
template <class Spec>
concept HasFaults = requires(Spec spec) {
  spec.poll_faults;
};
}  // namespace detail

/// A row of a plan's operand table, for bindings, documents and tests.
struct OperandInfo {
  /// The field's C++ type. The last two are std::optional.
  enum class Kind : uint8_t { Tensor, Matrix, Weight, Bank, Float, Int32, MaybeFloat, MaybeInt64 };

  std::string name;
  Kind kind = Kind::Tensor;
  size_t offset = 0;  ///< Of the field in the plan's operands.
  /// Its types and shapes, as in "dtype[rows, k] | none", or a scalar's range.
  std::string form;
  std::string help;
  bool is_written = false;
  bool is_required = false;

  template <class Field>
  [[nodiscard]] Field& in(void* operands) const {
    return *reinterpret_cast<Field*>(static_cast<std::byte*>(operands) + offset);
  }
  template <class Field>
  [[nodiscard]] const Field& in(const void* operands) const {
    return in<Field>(const_cast<void*>(operands));
  }
};

/// An immutable operation. It runs on any stream of its context, from any thread, and in graphs.
template <class SpecType, class OperandsType>
class Plan : public detail::Handle<const detail::PlanState<SpecType>> {
 public:
  using Spec = SpecType;
  using Operands = OperandsType;

  /// Checks the spec, chooses kernels, and loads them or starts to compile them. It reserves the
  /// workspace on `stream`.
  Plan(const Stream& stream, const Spec& spec);

  /// Fills the compiler's cache with all that such a plan, and packing its weights, would compile
  /// for that GPU, which need not be present.
  static void precompile(const Spec& spec, const DeviceProperties& device);

  static const std::vector<OperandInfo>& operands();

  /// Checks the operands and enqueues. It can be captured.
  void execute(const Stream& stream, const Operands& operands) const;

  [[nodiscard]] const Spec& spec() const;

  /// Names the kernels that serve this many rows or tokens, for people to read.
  [[nodiscard]] std::string describe(int64_t rows = 1) const;

  /// The most that a call needs of the workspace which all plans on a stream share.
  [[nodiscard]] int64_t workspace_bytes() const;

  /// False while some of its kernels are not yet loaded, so that `execute` may wait for them.
  [[nodiscard]] bool is_ready() const;

  [[nodiscard]] const Status& status() const requires detail::HasFaults<SpecType>;
};

}  // namespace sluice
