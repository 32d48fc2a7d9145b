#include "jit/disk_cache.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fstream>
#include <iomanip>
#include <random>

#include "core/fail.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSuffix = ".kernel";
constexpr size_t kHashLength = 32;

// Covers the key too, so that a file under another entry's name counts as damaged.
std::string checksum(const std::string& key, std::string_view value) {
  return content_hash(key + content_hash(value));
}

}  // namespace

std::string content_hash(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  const std::ifstream file(directory_ / (key + kSuffix), std::ios::binary);
  const std::string entry = concat(file.rdbuf());
  if (entry.size() < kHashLength) return std::nullopt;
  std::string value = entry.substr(kHashLength);
  if (!entry.starts_with(checksum(key, value))) return std::nullopt;
  return value;
}

void DiskCache::store(const std::string& key, std::string_view value) const {
  std::error_code error;
  fs::create_directories(directory_, error);
  std::random_device random;
  const fs::path draft = directory_ / concat(key, ".", random(), random(), ".draft");
  std::ofstream file(draft, std::ios::binary);
  file << checksum(key, value) << value;
  file.close();
  if (file) fs::rename(draft, directory_ / (key + kSuffix), error);
  fs::remove(draft, error);
}

}  // namespace sluice
