#include "jit/disk_cache.hpp"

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
constexpr size_t kHashLength = 16;
/// A draft this old was left by a process that died.
constexpr std::chrono::hours kDraftLifetime{1};

/// What an entry has between its checksum and its value.
std::string heading(const std::string& key) { return concat(key.size(), ":", key); }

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
        path.filename().string().find_first_not_of("0123456789abcdef") < kHashLength) {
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
  return concat(std::hex, std::setfill('0'), std::setw(kHashLength),
                std::hash<std::string_view>()(bytes));
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  return concat(file.rdbuf());
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  const fs::path path = directory_ / (content_hash(key) + kSuffix);
  const std::string entry = read_file(path);
  if (entry.size() < kHashLength) return std::nullopt;
  const std::string_view body = std::string_view(entry).substr(kHashLength);
  const std::string expected = heading(key);
  if (!body.starts_with(expected) || !entry.starts_with(content_hash(body))) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return std::string(body.substr(expected.size()));
}

void DiskCache::store(const std::string& key, std::string_view value) const {
  const std::string body = heading(key).append(value);
  if (static_cast<int64_t>(kHashLength + body.size()) > max_bytes_) return;
  const std::string name = content_hash(key);
  std::error_code error;
  fs::create_directories(directory_, error);
  std::random_device random;
  const fs::path draft = directory_ / concat(name, ".", random(), random(), kDraftSuffix);
  std::ofstream file(draft, std::ios::binary);
  file << content_hash(body) << body;
  file.close();
  // The file system's own stamp is too coarse to order it against loads.
  fs::last_write_time(draft, fs::file_time_type::clock::now(), error);
  if (file) fs::rename(draft, directory_ / (name + kSuffix), error);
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
  std::ranges::sort(files, std::greater(), &File::used);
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
