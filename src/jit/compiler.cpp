#include "sluice/jit/compiler.hpp"

#include <atomic>
#include <cstdlib>

#include "core/fail.hpp"
#include "jit/disk_cache.hpp"
#include "jit/nvrtc.hpp"

namespace sluice {

class detail::CompilerState {
 public:
  explicit CompilerState(std::filesystem::path directory) : cache(std::move(directory)) {}

  const DiskCache cache;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> misses = 0;
};

namespace {

namespace fs = std::filesystem;

/// Part of every key: raise it when entries or our own NVRTC options change.
constexpr const char* kCacheVersion = "1";

fs::path default_cache_directory() {
  for (const auto& [variable, below] : {std::pair{"SLUICE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "sluice"},
                                        {"HOME", ".cache/sluice"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return ".sluice-cache";
}

/// Length-prefixed, so that no two lists of fields give the same bytes.
void append_field(std::string& record, std::string_view field) {
  record.append(std::to_string(field.size())).append(":").append(field);
}

std::string take_field(std::string_view& record) {
  const size_t colon = record.find(':');
  const size_t size = std::stoull(std::string(record.substr(0, colon)));
  std::string field(record.substr(colon + 1, size));
  record.remove_prefix(colon + 1 + size);
  return field;
}

std::string cache_key(const Source& source, const std::string& architecture) {
  std::string record;
  for (const std::string& field :
       {std::string(kCacheVersion), nvrtc::identity(), architecture, source.name, source.text,
        std::to_string(source.headers.size())}) {
    append_field(record, field);
  }
  for (const auto& [name, text] : source.headers) {
    append_field(record, name);
    append_field(record, text);
  }
  for (const std::string& option : source.options) append_field(record, option);
  return content_hash(record);
}

}  // namespace

Compiler::Compiler(const CompilerOptions& options)
    : Handle(std::make_shared<detail::CompilerState>(
          options.cache_directory.empty() ? default_cache_directory() : options.cache_directory)) {}

const Compiler& Compiler::shared() {
  static const auto* const compiler = new Compiler;
  return *compiler;
}

std::string Compiler::version() { return nvrtc::version(); }

Binary Compiler::compile(const Source& source, const std::string& architecture) const {
  require(architecture.starts_with("sm_"), "architecture: expected one like sm_90a, got '",
          architecture, "'");
  const std::string key = cache_key(source, architecture);
  if (const auto entry = backend().cache.load(key)) {
    ++backend().hits;
    std::string_view record = *entry;
    return {.image = take_field(record), .log = take_field(record)};
  }
  ++backend().misses;
  Binary binary = nvrtc::compile(source, architecture);
  std::string record;
  append_field(record, binary.image);
  append_field(record, binary.log);
  backend().cache.store(key, record);
  return binary;
}

const fs::path& Compiler::cache_directory() const { return backend().cache.directory(); }

CacheStatistics Compiler::statistics() const { return {backend().hits, backend().misses}; }

}  // namespace sluice
