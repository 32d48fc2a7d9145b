#pragma once

// Grouped GEMMs: groups of rows, each with one matrix of a bank that the device chooses:
//   output = gate(alphas[matrix] * input * bank[matrix]^T + bias[matrix])
// A group whose index is -1 is skipped, and its rows of the output stay as they were. So is a group
// with a bad index, count or offset, which is a fault. docs/moe.md has the rest.

#include "sluice/ops/linear.hpp"

namespace sluice {

namespace detail {
class Contract;
}

/// docs/reference.md has their types, shapes and meanings.
struct GroupedOperands {
  TensorView input{};
  MatrixView quantized_input{};
  PackedBank bank{nullptr};
  TensorView alphas{};
  TensorView bias{};
  TensorView output{};
  std::optional<float> output_scale{};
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
  /// A row's output has the same bits whatever the groups, the other rows and the limits above are.
  bool batch_invariant = false;

  bool operator==(const IndexedSpec&) const = default;
};

struct IndexedOperands {
  TensorView indices{};
  GroupedOperands gemm{};
};

/// Groups of equal height: group g makes rows [g M, (g + 1) M) of the output with matrix
/// indices[g].
class IndexedPlan : public Plan<IndexedSpec, IndexedOperands> {
 public:
  using Plan::Plan;

  using Plan::execute;
  void execute(const Stream& stream, const TensorView& indices,
               const GroupedOperands& operands) const {
    execute(stream, {indices, operands});
  }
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
  /// A row's output has the same bits whatever the groups, the other rows and the limits above are.
  bool batch_invariant = false;

  bool operator==(const VariableSpec&) const = default;
};

/// Vectors on the device, with an element for each group. Groups may be empty, come in any order,
/// leave gaps and share a matrix. Where they overlap, the output is either's.
struct RowGroups {
  TensorView indices{};
  TensorView rows{};
  TensorView offsets{};
  TensorView scale_offsets{};
};

struct VariableOperands {
  RowGroups groups{};
  GroupedOperands gemm{};
};

/// Groups whose heights and places only the device knows.
class VariablePlan : public Plan<VariableSpec, VariableOperands> {
 public:
  VariablePlan(const Stream& stream, const VariableSpec& spec);

  using Plan::execute;
  void execute(const Stream& stream, const RowGroups& groups,
               const GroupedOperands& operands) const {
    execute(stream, {groups, operands});
  }

  /// Two GEMMs of the same groups and height, in one launch.
  void execute_pair(const Stream& stream, const RowGroups& groups, const GroupedOperands& gate,
                    const GroupedOperands& up) const;

 private:
  std::shared_ptr<const detail::Contract> pair_contract_;
};

}  // namespace sluice
