#include "results_file.hpp"

#include <unistd.h>

#include <fstream>

#include "sluice/sluice.hpp"

namespace sluice::cli {
namespace {

constexpr std::chrono::seconds kSaveInterval{2};

[[noreturn]] void fail_to_write(const std::filesystem::path& path) {
  throw Error(ErrorCode::Io, "--json: cannot write to " + path.string());
}

}  // namespace

ResultsFile::ResultsFile(std::filesystem::path path) : path_(std::move(path)) {
  if (path_.empty()) return;
  const auto target = exists(path_) ? path_ : absolute(path_).parent_path() / ".";
  if (is_directory(path_) || access(target.c_str(), W_OK) != 0) fail_to_write(path_);
}

void ResultsFile::update(const nlohmann::ordered_json& results) {
  if (std::chrono::steady_clock::now() >= next_update_ && !is_other(path_)) save(results);
}

void ResultsFile::save(const nlohmann::ordered_json& results) {
  if (path_.empty()) return;
  const std::string text = results.dump(1);
  if (!(std::ofstream(path_) << text << std::endl)) fail_to_write(path_);
  next_update_ = std::chrono::steady_clock::now() + kSaveInterval;
}

}  // namespace sluice::cli
