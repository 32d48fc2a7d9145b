#include <bit>

#include "plans.hpp"
#include "sluice/ops/pack.hpp"

namespace sluice::python {
namespace {

using OperandKind = OperandInfo::Kind;

/// In the order of their kinds.
constexpr std::array kAnnotations{"_Tensor",
                                  "sluice.MatrixView",
                                  "sluice.PackedWeight",
                                  "sluice.PackedBank",
                                  "float",
                                  "int",
                                  "float",
                                  "int"};

std::string default_of(const OperandInfo& row, const void* blank) {
  if (row.is_required) return "";
  if (row.kind == OperandKind::Float) return join(" = ", row.in<float>(blank));
  if (row.kind == OperandKind::Int32) return join(" = ", row.in<int32_t>(blank));
  return " | None = None";
}

template <class Field>
void set_field(const OperandInfo& row, void* operands, nb::handle value) {
  if (nb::try_cast(value, row.in<Field>(operands))) return;
  throw nb::type_error(join(row.name, ": expected ", kAnnotations[static_cast<size_t>(row.kind)],
                            ", got ", type_of(value))
                           .c_str());
}

void set_operand(const OperandInfo& row, void* operands, nb::handle value, const Stream& stream) {
  if (value.is_none() && !row.is_required && row.kind <= OperandKind::Matrix) return;
  switch (row.kind) {
    case OperandKind::Tensor:
      row.in<TensorView>(operands) = import_tensor(value, row.name.c_str(), &stream);
      return;
    case OperandKind::Matrix: return set_field<MatrixView>(row, operands, value);
    case OperandKind::Weight: return set_field<PackedWeight>(row, operands, value);
    case OperandKind::Bank: return set_field<PackedBank>(row, operands, value);
    case OperandKind::Float: return set_field<float>(row, operands, value);
    case OperandKind::Int32: return set_field<int32_t>(row, operands, value);
    case OperandKind::MaybeFloat: return set_field<std::optional<float>>(row, operands, value);
    case OperandKind::MaybeInt64: return set_field<std::optional<int64_t>>(row, operands, value);
  }
}

}  // namespace

OperandKeywords::OperandKeywords(std::span<const OperandInfo> table, const void* blank_operands,
                                 size_t positional, const std::string& parameters)
    : signature("def execute(self, stream: sluice.Stream, " + parameters + "*"),
      help("Checks the operands and enqueues. It can be captured.\n"),
      rows_(table.subspan(positional)) {
  for (const OperandInfo& row : table) {
    help += join("\n", row.name, ": ", row.form, row.is_written ? ", written" : "",
                 row.help.empty() ? "" : "\n    ", row.help);
  }
  for (const OperandInfo& row : rows_) {
    signature += join(", ", row.name, ": ", kAnnotations[static_cast<size_t>(row.kind)],
                      default_of(row, blank_operands));
    required_ |= uint64_t{row.is_required} << names_.size();
    names_.emplace_back(PyUnicode_InternFromString(row.name.c_str()));
  }
  signature += ") -> None";
}

void OperandKeywords::fill(void* operands, const nb::kwargs& keywords, const Stream& stream) const {
  uint64_t missing = required_;
  for (const auto [key, value] : keywords) {
    const nb::handle name = key;
    auto found = std::ranges::find_if(names_, [&](nb::handle known) { return known.is(name); });
    if (found == names_.end()) {
      found = std::ranges::find_if(names_, [&](nb::handle known) { return known.equal(name); });
    }
    if (found == names_.end()) throw nb::type_error("unknown keyword");  // It gains its hint.
    const size_t index = found - names_.begin();
    set_operand(rows_[index], operands, value, stream);
    missing &= ~(uint64_t{1} << index);
  }
  if (missing == 0) return;
  const OperandInfo& row = rows_[std::countr_zero(missing)];
  throw nb::type_error(join(row.name, ": expected ", row.form, ", got no such keyword").c_str());
}

}  // namespace sluice::python
