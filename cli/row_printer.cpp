#include "row_printer.hpp"

#include <iomanip>
#include <iostream>
#include <sstream>

namespace sluice::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string text_of(const Json& value) {
  if (!value.is_number_float()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::ostringstream text;
  text << std::fixed << std::setprecision(value < 100 ? 2 : 1) << value.get<double>();
  return text.str();
}

}  // namespace

void RowPrinter::print(const Json& row) {
  Json cells;
  for (const auto& [key, value] : row.items()) {
    cells.update(value.is_object() ? value : Json{{key, value}});
  }
  std::vector<std::string> headings;
  for (const auto& [key, value] : cells.items()) {
    headings.push_back(key);
    const size_t least = value.is_string() ? 0 : value.is_number_float() ? 8 : 6;
    widths_[key] = std::max({widths_[key], key.size(), text_of(value).size(), least});
  }

  const auto print_line = [&](bool is_heading) {
    std::ostringstream line;
    for (const auto& [key, value] : cells.items()) {
      line << (value.is_string() ? std::left : std::right)
           << std::setw(static_cast<int>(widths_[key])) << (is_heading ? key : text_of(value))
           << "  ";
    }
    const std::string text = line.str();
    std::cout << text.substr(0, text.find_last_not_of(' ') + 1) << std::endl;
  };
  if (headings_.empty()) std::cout << title_ << '\n';
  if (headings != headings_) {
    std::cout << '\n';
    print_line(true);
    headings_ = headings;
  }
  print_line(false);
}

}  // namespace sluice::cli
