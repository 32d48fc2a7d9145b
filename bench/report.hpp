#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

namespace sluice::bench {

/// One measurement: "suite", what names the case, "us", and "peers" with a time for each.
using Row = nlohmann::ordered_json;

/// Adds the time of the same case with batch invariance, and its ratio to "us".
inline void add_invariant_time(Row& row, double us) {
  row["invariant_us"] = us;
  row["invariant_ratio"] = us / row["us"].get<double>();
}

/// Collects the rows of a run, and hands each to whoever shows them.
class Report {
 public:
  using Listener = std::function<void(const Row& row, int64_t done, int64_t expected)>;

  Report(const std::string& device, Listener listener)
      : json_{{"device", device}, {"rows", Row::array()}}, listener_(std::move(listener)) {}

  /// So many more rows will come.
  void expect(int64_t rows) { expected_ += rows; }

  void add(const Row& row) {
    json_["rows"].push_back(row);
    const auto done = static_cast<int64_t>(json_["rows"].size());
    expected_ = std::max(expected_, done);
    listener_(row, done, expected_);
  }

  [[nodiscard]] const nlohmann::ordered_json& json() const { return json_; }

 private:
  nlohmann::ordered_json json_;
  Listener listener_;
  int64_t expected_ = 0;
};

}  // namespace sluice::bench
