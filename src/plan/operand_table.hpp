#pragma once

// How an operation states its operands. A row's form is one or more alternatives:
//
//   dtype[rows, k] | none                     optional
//   f32 or dtype[heads]                       either type
//   index[sequences + 1] with page_size       only where that symbol is not 0; also `without`
//   index[...]                                any shape
//
// `float` is bf16, f16 or f32, and `index` is i32, u32 or i64. Any other word is a type's name or a
// symbol. An extent that the spec does not fix is set by the first operand that has it, in the
// order of the table. A matrix has a format for its type, and a packed weight's form is its symbol.

#include <cfloat>
#include <optional>
#include <variant>

#include "sluice/ops/pack.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

/// The alignment of each row of a tensor that TMA or 16-byte loads read.
constexpr int64_t kInputAlignment = 16;

/// An extent that a call chooses. One with no symbol may be up to 2^30.
struct AtMost {
  int64_t most;
  /// The call's size: `describe` and the workspace count these, and with none there is no work.
  /// An operation with no size has work unless its outputs are empty.
  bool is_size = false;
};
inline AtMost size_up_to(int64_t most) { return {most, true}; }

/// What a word of the forms means for one spec.
struct Symbol {
  std::string_view name;
  std::variant<int64_t, AtMost, DType, WeightFormat, WeightSpec, BankSpec> value;
};
using Symbols = std::vector<Symbol>;

struct ScalarRange {
  const char* text;
  double least;
  double most;
};
constexpr ScalarRange kFinite{"a finite number", -FLT_MAX, FLT_MAX};
constexpr ScalarRange kFromZero{"a finite number from 0 up", 0, FLT_MAX};
constexpr ScalarRange kFromOne{"at least 1", 1, FLT_MAX};
constexpr ScalarRange kScaleRange{"2^-40 to 2^40", 0x1p-40, 0x1p40};

/// Unless it says otherwise, a tensor has consecutive elements along its last axis, any other
/// positive strides, and its elements' alignment. What is written overlaps no other operand.
struct OperandRow : OperandInfo {
  /// Each run along the last axis starts on a 16-byte boundary.
  OperandRow aligned() && { return with(&OperandRow::alignment, kInputAlignment); }
  /// The same, but 8 bytes will do for runs that are not a multiple of 16 bytes long.
  OperandRow aligned_heads() && {
    return std::move(*this).aligned().with(&OperandRow::is_heads, true);
  }
  OperandRow contiguous() && { return with(&OperandRow::is_contiguous, true); }
  /// The first of three axes may have a stride of 0.
  OperandRow broadcast() && { return with(&OperandRow::broadcasts, true); }
  /// It may be that very operand, for work in place.
  OperandRow may_be(std::string other) && {
    twins.push_back(std::move(other));
    return std::move(*this);
  }
  /// It is written in place where that operand is left out.
  OperandRow written_without(const TensorView& output) && {
    return with(&OperandRow::output_field, static_cast<const void*>(&output));
  }
  /// It is also written where that operand is given.
  OperandRow written_with(const TensorView& other) && {
    return std::move(*this).written_without(other).with(&OperandRow::is_written_with, true);
  }
  /// Kernels read i64 themselves. Other indices are narrowed for them.
  OperandRow reads_i64() && { return with(&OperandRow::is_narrowed, false); }

  const void* field = nullptr;         ///< In the blank operands that the table is made from.
  const void* output_field = nullptr;  ///< The operand that decides whether this one is written.
  bool is_written_with = false;
  int64_t alignment = 1;
  bool is_heads = false;
  bool is_contiguous = false;
  bool broadcasts = false;
  bool is_narrowed = false;
  std::vector<std::string> twins{};
  std::optional<ScalarRange> range{};

 private:
  template <class T>
  OperandRow with(T OperandRow::*member, T value) {
    this->*member = value;
    return std::move(*this);
  }
};
using OperandTable = std::vector<OperandRow>;

template <class Field>
constexpr OperandInfo::Kind kind_of() {
  return OperandInfo::Kind(
      std::variant<TensorView*, MatrixView*, PackedWeight*, PackedBank*, float*, int32_t*,
                   std::optional<float>*, std::optional<int64_t>*>(static_cast<Field*>(nullptr))
          .index());
}

OperandRow operand_row(std::string name, OperandInfo::Kind kind, const void* field,
                       const char* form, const char* help, bool is_written);

template <class Field>
OperandRow reads(std::string name, const Field& field, const char* form, const char* help) {
  return operand_row(std::move(name), kind_of<Field>(), &field, form, help, false);
}

template <class Field>
OperandRow writes(std::string name, const Field& field, const char* form, const char* help) {
  return operand_row(std::move(name), kind_of<Field>(), &field, form, help, true);
}

template <class Field>
OperandRow scalar(std::string name, const Field& field, const char* help,
                  std::optional<ScalarRange> range = {}) {
  OperandRow scalar = reads(std::move(name), field, range ? range->text : "any number", help);
  scalar.range = range;
  return scalar;
}

/// Gives the rows their offsets, and adds their rules to their help.
OperandTable finished(OperandTable table, const void* blank_operands);

}  // namespace sluice
