#include "inspect.hpp"

#include <array>
#include <cctype>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

namespace sluice::cli {
namespace {

using Json = nlohmann::ordered_json;

/// A matrix with its scales, or a tensor that belongs to no matrix.
struct Item {
  std::string name;
  std::string type;
  std::vector<int64_t> shape;
  int64_t size_bytes = 0;
};

struct Contents {
  std::vector<Item> matrices;
  std::vector<Item> stacked_banks;
  std::vector<Item> others;
  int64_t parameters = 0;
  int64_t size_bytes = 0;
};

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

Contents read_contents(const Checkpoint& checkpoint) {
  Contents contents;
  std::set<std::string> in_matrices;
  const auto claim = [&](const std::vector<std::string>& tensors) {
    int64_t bytes = 0;
    for (const std::string& tensor : tensors) bytes += checkpoint.tensor_info(tensor).size_bytes;
    in_matrices.insert(tensors.begin(), tensors.end());
    return bytes;
  };
  for (const std::string& layer : checkpoint.matrix_names()) {
    const MatrixView matrix = checkpoint.matrix(layer);
    contents.matrices.push_back({layer,
                                 std::string(name(matrix.format)),
                                 {matrix.n(), matrix.k()},
                                 claim(checkpoint.matrix_tensor_names(layer))});
  }
  for (const std::string& bank : checkpoint.bank_names()) {
    const BankInfo& info = checkpoint.bank_info(bank);
    if (info.stacked_tensors.empty()) continue;
    contents.stacked_banks.push_back({bank,
                                      std::string(name(info.format)),
                                      {info.experts, info.n, info.k},
                                      claim(info.stacked_tensors)});
  }
  for (const std::string& tensor : checkpoint.tensor_names()) {
    const TensorInfo& info = checkpoint.tensor_info(tensor);
    if (in_matrices.contains(tensor)) continue;
    contents.others.push_back({tensor, lower_case(info.dtype), info.shape, info.size_bytes});
  }
  for (const auto* items : {&contents.matrices, &contents.stacked_banks, &contents.others}) {
    for (const Item& item : *items) {
      int64_t elements = 1;
      for (const int64_t extent : item.shape) elements *= extent;
      contents.parameters += elements;
      contents.size_bytes += item.size_bytes;
    }
  }
  return contents;
}

std::string format_shape(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : " x ") + std::to_string(extent);
  return text.empty() ? "scalar" : text;
}

/// Three digits in the largest unit that fits, each a thousand times the last.
std::string format_scaled(int64_t count, const std::array<const char*, 5>& units) {
  auto value = static_cast<double>(count);
  size_t unit = 0;
  for (; value >= 999.5 && unit + 1 < units.size(); ++unit) value /= 1000;
  std::ostringstream text;
  text << std::setprecision(3) << value << units[unit];
  return text.str();
}

void print_table(std::string_view title, const std::vector<Item>& items, std::ostream& out) {
  if (items.empty()) return;
  std::map<std::array<std::string, 3>, std::vector<const Item*>> kinds;
  for (const Item& item : items) {
    kinds[{name_pattern(item.name), item.type, format_shape(item.shape)}].push_back(&item);
  }
  using Row = std::array<std::string, 5>;
  std::vector<Row> rows = {{std::string(title), "Type", "Shape", "Count", "Size"}};
  for (const auto& [kind, alike] : kinds) {
    int64_t bytes = 0;
    for (const Item* item : alike) bytes += item->size_bytes;
    rows.push_back({alike.size() == 1 ? alike[0]->name : kind[0], kind[1], kind[2],
                    std::to_string(alike.size()), format_bytes(bytes)});
  }
  std::array<int, 5> widths{};
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  out << '\n';
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      out << (i > 0 ? "  " : "") << (i < 3 ? std::left : std::right) << std::setw(widths[i])
          << row[i];
    }
    out << '\n';
  }
}

}  // namespace

void print_summary(const Checkpoint& checkpoint, std::ostream& out) {
  const Contents contents = read_contents(checkpoint);
  out << "Scheme      " << checkpoint.scheme() << '\n'
      << "Parameters  " << format_scaled(contents.parameters, {"", " K", " M", " B", " T"}) << '\n'
      << "Size        " << format_bytes(contents.size_bytes) << " in "
      << counted(checkpoint.tensor_names().size(), "tensor") << ", "
      << counted(checkpoint.files().size(), "file") << '\n';
  print_table("Matrix", contents.matrices, out);
  print_table("Stacked experts", contents.stacked_banks, out);
  print_table("Other tensor", contents.others, out);
}

void print_json(const Checkpoint& checkpoint, std::ostream& out) {
  const Contents contents = read_contents(checkpoint);
  Json report = {{"scheme", checkpoint.scheme()},     {"parameters", contents.parameters},
                 {"size_bytes", contents.size_bytes}, {"files", Json::array()},
                 {"matrices", Json::array()},         {"banks", Json::array()},
                 {"tensors", Json::array()}};
  for (const auto& file : checkpoint.files()) report["files"].push_back(file.string());
  for (const Item& item : contents.matrices) {
    Json entry = {{"name", item.name},
                  {"format", item.type},
                  {"shape", item.shape},
                  {"size_bytes", item.size_bytes}};
    if (const MatrixView matrix = checkpoint.matrix(item.name); matrix.group_size > 0) {
      entry["group_size"] = matrix.group_size;
      entry["act_order"] = matrix.group_index.is_set();
    }
    report["matrices"].push_back(std::move(entry));
  }
  for (const std::string& bank : checkpoint.bank_names()) {
    const BankInfo& info = checkpoint.bank_info(bank);
    report["banks"].push_back({{"name", bank},
                               {"format", name(info.format)},
                               {"shape", {info.experts, info.n, info.k}},
                               {"stacked_tensors", info.stacked_tensors}});
  }
  for (const std::string& tensor : checkpoint.tensor_names()) {
    const TensorInfo& info = checkpoint.tensor_info(tensor);
    report["tensors"].push_back({{"name", tensor},
                                 {"dtype", info.dtype},
                                 {"shape", info.shape},
                                 {"size_bytes", info.size_bytes},
                                 {"file", checkpoint.files()[info.file].filename().string()}});
  }
  // A path need not be UTF-8.
  out << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

std::string name_pattern(std::string_view name) {
  std::string pattern;
  for (size_t begin = 0; begin <= name.size();) {
    const std::string_view word = name.substr(begin, name.find('.', begin) - begin);
    const bool is_number = !word.empty() && word.find_first_not_of("0123456789") == word.npos;
    pattern.append(begin > 0 ? "." : "").append(is_number ? "*" : word);
    begin += word.size() + 1;
  }
  return pattern;
}

std::string format_bytes(int64_t bytes) {
  return format_scaled(bytes, {" B", " kB", " MB", " GB", " TB"});
}

std::string counted(size_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

}  // namespace sluice::cli
