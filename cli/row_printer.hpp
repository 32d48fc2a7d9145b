#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace sluice::cli {

/// Prints objects to stdout as rows of a table, each as it comes. The keys are the headings, which
/// are printed again when they change, and a nested object gives a column for each of its keys.
class RowPrinter {
 public:
  /// The title is printed with the first row. `widths` are for keys whose texts vary in length.
  explicit RowPrinter(std::string title, std::map<std::string, size_t> widths = {})
      : title_(std::move(title)), widths_(std::move(widths)) {}

  void print(const nlohmann::ordered_json& row);

 private:
  std::string title_;
  std::map<std::string, size_t> widths_;
  std::vector<std::string> headings_;
};

}  // namespace sluice::cli
