#pragma once

// Products of groups of rows, each with one matrix of a bank that the device chooses:
//   output = gate(alphas[matrix] * input * bank[matrix]^T + bias[matrix])
// A group whose index is -1 is skipped, and its rows of the output stay as they were. So is a group
// with a bad index, count or offset, which is a fault. docs/moe.md has the rest.

#include "sluice/ops/linear.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct IndexedState;
struct VariableState;
}  // namespace detail

/// The tensors of one product. Inputs and the output are as in LinearOperands.
struct GroupedOperands {
  TensorView input{};
  /// Rows of NVFP4 codes start on 8-byte boundaries, and all others on 16.
  MatrixView quantized_input{};
  PackedBank bank;
  /// f32 [matrices]. Optional.
  TensorView alphas{};
  /// Contiguous [matrices, N] in bf16, f16 or f32. Optional.
  TensorView bias{};
  TensorView output{};
};

/// Which row of the input makes row r of the output, where each group has M rows.
enum class IndexedInput : uint8_t {
  PerGroup,   ///< Row r.
  Broadcast,  ///< Row r % M: every group multiplies the same M rows.
  Gathered,   ///< Row r / top_k.
};

struct IndexedSpec {
  BankSpec bank{};
  int64_t max_groups = 0;
  int64_t max_group_rows = 1;
  IndexedInput input = IndexedInput::PerGroup;
  int64_t top_k = 1;  ///< For Gathered.
  // As in LinearSpec.
  std::optional<DType> output{};
  std::optional<Gate> gate{};
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const IndexedSpec&) const = default;
};

/// Groups of equal height: group g makes rows [g M, (g + 1) M) of the output with matrix
/// indices[g].
class IndexedPlan : public detail::Handle<const detail::IndexedState> {
 public:
  /// Checks the spec, and compiles or loads its kernels. It cannot be captured.
  IndexedPlan(const Stream& stream, const IndexedSpec& spec);

  /// Fills the compiler's cache for that device, packing included. It needs no GPU.
  static void precompile(const IndexedSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `indices` is contiguous
  /// i32, u32 or i64 of any shape, with an element for each group. M follows from the output.
  void execute(const Stream& stream, const TensorView& indices,
               const GroupedOperands& operands) const;

  [[nodiscard]] const IndexedSpec& spec() const;
  [[nodiscard]] const Status& status() const;
};

struct VariableSpec {
  BankSpec bank{};
  int64_t max_groups = 0;
  int64_t max_group_rows = 0;
  int64_t max_rows = 0;  ///< Of the input and the output, gaps included.
  // As in LinearSpec.
  std::optional<DType> output{};
  std::optional<Gate> gate{};
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const VariableSpec&) const = default;
};

/// Vectors of i32 or u32 on the device, with an element for each group. Groups may be empty, come
/// in any order, leave gaps and share a matrix. Where they overlap, the output is either's.
struct RowGroups {
  TensorView indices{};  ///< Its matrix. These may be i64 too.
  TensorView rows{};
  TensorView offsets{};  ///< Its first row, in the input and in the output.
  /// With swizzled scales of the input: its first row in those. By default as `offsets`.
  TensorView scale_offsets{};
};

/// Groups whose heights and places only the device knows.
class VariablePlan : public detail::Handle<const detail::VariableState> {
 public:
  /// Checks the spec, and compiles or loads its kernels. It cannot be captured.
  VariablePlan(const Stream& stream, const VariableSpec& spec);

  /// Fills the compiler's cache for that device, packing included. It needs no GPU.
  static void precompile(const VariableSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits.
  void execute(const Stream& stream, const RowGroups& groups,
               const GroupedOperands& operands) const;

  /// Two products of the same groups and height, in one launch.
  void execute_pair(const Stream& stream, const RowGroups& groups, const GroupedOperands& gate,
                    const GroupedOperands& up) const;

  [[nodiscard]] const VariableSpec& spec() const;
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
