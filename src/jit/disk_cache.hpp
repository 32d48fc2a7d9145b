#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sluice {

/// 64 bits, in hexadecimal. For file names and checksums, never to prove two inputs equal.
std::string content_hash(std::string_view bytes);

/// Empty if it cannot be read.
std::string read_file(const std::filesystem::path& path);

/// Checksummed files, published by rename, so that readers see a whole entry or none. Each holds
/// its whole key, so a hash collision is only a miss. A folder that cannot be written is only read.
class DiskCache {
 public:
  DiskCache(std::filesystem::path directory, int64_t max_bytes)
      : directory_(std::move(directory)), max_bytes_(max_bytes) {}

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }

  /// Nothing if the entry is missing or damaged.
  [[nodiscard]] std::optional<std::string> load(const std::string& key) const;
  /// Then removes the least recently used entries that exceed the limit.
  void store(const std::string& key, std::string_view value) const;

  [[nodiscard]] int64_t size_bytes() const;

 private:
  void evict() const;

  std::filesystem::path directory_;
  int64_t max_bytes_;
};

}  // namespace sluice
