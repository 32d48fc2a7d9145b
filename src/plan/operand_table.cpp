#include "plan/operand_table.hpp"

namespace sluice {

OperandRow operand_row(std::string name, OperandInfo::Kind kind, const void* field,
                       const char* form, const char* help, bool is_written) {
  const auto has = [&](const char* word) {
    return std::string_view(form).find(word) != std::string_view::npos;
  };
  OperandRow row{{std::move(name), kind, 0, form, help, is_written}, field};
  row.is_required =
      kind <= OperandInfo::Kind::Bank && !has("none") && has(" with ") == has(" without ");
  row.is_narrowed = has("index[");
  return row;
}

OperandTable finished(OperandTable table, const void* blank_operands) {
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
