#pragma once

#include <array>

#include "plan/operand_table.hpp"

namespace sluice::detail {

/// An extent that each call chooses.
struct Extent : AtMost {
  std::string name;
};
/// Their values in a call so far; -1 until an operand has one.
using ExtentValues = std::array<int64_t, 8>;

/// What most calls need to know of a row, in one cache line: the driver's work between two calls
/// evicts the table from L1. It knows a tensor's usual case, which is its first form with no gaps.
struct alignas(64) Shortcut {
  static constexpr int kMostAxes = 4;

  /// The bytes of a usual tensor, whose extents it then sets. Otherwise 0.
  int64_t match(const TensorView& view, ExtentValues& values) const;

  uint32_t offset;
  uint8_t row;
  OperandInfo::Kind kind;
  bool may_be_absent;
  bool is_written;
  uint32_t types = 0;  ///< A bit for each DType.
  uint8_t alignment = 1;
  uint8_t rank = 0;
  std::array<int8_t, kMostAxes> extents{};
  std::array<int32_t, kMostAxes> numbers{};
  std::array<int32_t, kMostAxes> limits{};
  float least = 0;  ///< A scalar's range.
  float most = 0;
};

/// What one operand may be under one spec.
class Form {
 public:
  /// Adds to `extents` those that it is the first to name.
  Form(const OperandRow& row, const Symbols& symbols, std::vector<Extent>& extents);

  [[nodiscard]] Shortcut shortcut(size_t row, const std::vector<Extent>& extents) const;

  /// Sets the extents that it is the first to have, or throws. `type` is a DType or a WeightFormat.
  void match(int type, const Dims& shape, const std::vector<Extent>& extents,
             ExtentValues& values) const;
  [[noreturn]] void refuse(const std::string& got, const std::vector<Extent>& extents,
                           const ExtentValues& values) const;

  /// For a packed weight, with 0 matrices, or a bank.
  [[nodiscard]] const BankSpec& bank() const { return bank_; }

 private:
  /// `number` plus, unless it is -1, the value of `extent`.
  struct Axis {
    int64_t number = 0;
    int extent = -1;
  };
  struct Alternative {
    std::vector<int> types{};
    std::vector<Axis> axes{};
    bool has_any_shape = false;
  };

  static bool fits(const Alternative& alternative, int type, const Dims& shape,
                   const ExtentValues& values);
  [[nodiscard]] std::string type_name(int type) const;

  const OperandRow* row_;
  std::vector<Alternative> alternatives_;
  bool may_be_absent_ = false;
  std::string why_none_;
  BankSpec bank_;
};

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

  /// The extent that is a call's size.
  [[nodiscard]] Extent size() const;

 private:
  void check_row(size_t index, const void* operands, ExtentValues& values, CheckedCall& call) const;

  const OperandTable& table_;
  Device device_;
  int size_extent_ = -1;
  std::vector<Shortcut> shortcuts_;  ///< For the rows that have something to check.
  std::vector<Extent> extents_;
  std::vector<Form> forms_;  ///< One for each row.
};

}  // namespace sluice::detail
