#pragma once

#include <chrono>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace sluice::cli {

/// The file of `bench --json`. It grows with the run, so one that is cut off keeps its rows.
class ResultsFile {
 public:
  /// A run is long, so a file that cannot be written is refused before it. An empty path is none.
  explicit ResultsFile(std::filesystem::path path);

  /// Saves now and then. A pipe, which cannot be rewritten, waits for `save`.
  void update(const nlohmann::ordered_json& results);
  void save(const nlohmann::ordered_json& results);

 private:
  std::filesystem::path path_;
  std::chrono::steady_clock::time_point next_update_;
};

}  // namespace sluice::cli
