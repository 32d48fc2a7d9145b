#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sluice {

/// 128 bits of XXH3, in hexadecimal.
std::string content_hash(std::string_view bytes);

/// Checksummed files, published by rename, so that readers see a whole entry or none. A folder that
/// cannot be written is only read.
class DiskCache {
 public:
  explicit DiskCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }

  /// Nothing if the entry is missing or damaged.
  [[nodiscard]] std::optional<std::string> load(const std::string& key) const;
  void store(const std::string& key, std::string_view value) const;

 private:
  std::filesystem::path directory_;
};

}  // namespace sluice
