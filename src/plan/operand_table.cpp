#include "plan/operand_table.hpp"

#include <algorithm>

#include "core/sizes.hpp"
#include "plan/kernels/narrow.cuh"

namespace sluice {

OperandRow operand_row(std::string name, OperandInfo::Kind kind, const void* field,
                       const char* form, const char* help, bool is_written) {
  const std::string_view text = form;
  const auto has = [&](std::string_view word) { return text.find(word) != std::string_view::npos; };
  const auto condition = [&](std::string_view word) {
    if (!has(word)) return std::string_view();
    const std::string_view rest = text.substr(text.find(word) + word.size());
    return rest.substr(0, rest.find(" |"));
  };
  OperandRow row{{std::move(name), kind, 0, form, help, is_written}, field};
  // Forms with and without one condition cover every spec. Those of two conditions need not.
  row.is_required = kind <= OperandInfo::Kind::Bank && !has("none") &&
                    condition(" with ") == condition(" without ");
  row.is_narrowed = has("index[");
  return row;
}

OperandTable finished(OperandTable table, const void* blank_operands) {
  require_range("index operands", std::ranges::count_if(table, &OperandRow::is_narrowed), 0,
                device::kMostNarrowedArrays);
  for (OperandRow& row : table) {
    row.offset = static_cast<const char*>(row.field) - static_cast<const char*>(blank_operands);
    const auto add = [&](const std::string& text) {
      row.help += (row.help.empty() ? "" : " ") + text;
    };
    if (row.alignment > 1) add("Rows start on 16-byte boundaries.");
    if (row.is_heads) add("8 will do where a row's bytes are not a multiple of 16.");
    if (row.is_contiguous) add("Contiguous.");
    if (row.twins.empty()) continue;
    std::string twins = row.twins[0];
    for (size_t i = 1; i < row.twins.size(); ++i) twins += " or " + row.twins[i];
    add("It may be " + twins + " itself.");
  }
  return table;
}

}  // namespace sluice
