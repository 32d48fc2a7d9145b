#include "jit/disk_cache.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <random>
#include <vector>

#include "core/fail.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSuffix = ".kernel";
constexpr const char* kDraftSuffix = ".draft";
constexpr size_t kHashLength = 32;
/// A draft this old was left by a process that died.
constexpr std::chrono::hours kDraftLifetime{1};

// Covers the key too, so that a file under another entry's name counts as damaged.
std::string checksum(const std::string& key, std::string_view value) {
  return content_hash(key + content_hash(value));
}

struct File {
  fs::path path;
  int64_t bytes;
  fs::file_time_type used;
};

/// Only files named as ours are. Other processes may remove them meanwhile.
std::vector<File> list(const fs::path& directory, const char* suffix) {
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; entry != end; entry.increment(error)) {
    const fs::path& path = entry->path();
    if (path.extension() != suffix ||
        path.filename().string().find_first_not_of("0123456789abcdef") != kHashLength) {
      continue;
    }
    std::error_code gone;
    const auto bytes = static_cast<int64_t>(entry->file_size(gone));
    if (!gone) files.push_back({path, bytes, entry->last_write_time(gone)});
  }
  return files;
}

}  // namespace

std::string content_hash(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  return concat(file.rdbuf());
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  const fs::path path = directory_ / (key + kSuffix);
  const std::string entry = read_file(path);
  if (entry.size() < kHashLength) return std::nullopt;
  std::string value = entry.substr(kHashLength);
  if (!entry.starts_with(checksum(key, value))) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return value;
}

void DiskCache::store(const std::string& key, std::string_view value) const {
  if (static_cast<int64_t>(kHashLength + value.size()) > max_bytes_) return;
  std::error_code error;
  fs::create_directories(directory_, error);
  std::random_device random;
  const fs::path draft = directory_ / concat(key, ".", random(), random(), kDraftSuffix);
  std::ofstream file(draft, std::ios::binary);
  file << checksum(key, value) << value;
  file.close();
  // The file system's own stamp is too coarse to order it against loads.
  fs::last_write_time(draft, fs::file_time_type::clock::now(), error);
  if (file) fs::rename(draft, directory_ / (key + kSuffix), error);
  fs::remove(draft, error);
  evict();
}

int64_t DiskCache::size_bytes() const {
  int64_t bytes = 0;
  for (const File& file : list(directory_, kSuffix)) bytes += file.bytes;
  return bytes;
}

void DiskCache::evict() const {
  std::error_code ignored;
  std::vector<File> files = list(directory_, kSuffix);
  std::sort(files.begin(), files.end(),
            [](const File& a, const File& b) { return a.used > b.used; });
  int64_t bytes = 0;
  for (const File& file : files) {
    bytes += file.bytes;
    if (bytes > max_bytes_) fs::remove(file.path, ignored);
  }
  const auto stale = fs::file_time_type::clock::now() - kDraftLifetime;
  for (const File& draft : list(directory_, kDraftSuffix)) {
    if (draft.used < stale) fs::remove(draft.path, ignored);
  }
}

}  // namespace sluice
