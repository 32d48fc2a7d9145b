#pragma once

#include <array>

#include "plan/form.hpp"

namespace sluice::detail {

/// Operands that have passed their contract.
struct CheckedCall {
  /// The memory of a tensor, or of one part of a matrix.
  struct Region {
    const TensorView* view;
    const OperandRow* row;
    const char* part;  ///< Null for a tensor.
    uintptr_t begin;
    uintptr_t end;
    bool is_written;
  };

  CheckedCall() {}  // NOLINT(modernize-use-equals-default): the arrays need no zeros.

  std::array<Region, 24> regions;
  size_t region_count = 0;
  std::array<const std::shared_ptr<Owner>*, 2> weights;
  size_t weight_count = 0;
  int64_t size = 1;
  bool has_work = false;
  bool needs_narrowing = false;
};

/// An operand table, with the words of its forms filled in from one spec.
class Contract {
 public:
  Contract(const OperandTable& table, const Symbols& symbols, Device device);

  /// Throws, naming the operand, unless all have their types, shapes, device, layouts and ranges.
  void check(const void* operands, CheckedCall& call) const;

  [[nodiscard]] const OperandTable& table() const { return table_; }
  /// The extent that is a call's size.
  [[nodiscard]] Extent size() const;

 private:
  const OperandTable& table_;
  Device device_;
  std::vector<Extent> extents_;
  std::vector<Form> forms_;  ///< One for each row.
};

}  // namespace sluice::detail
