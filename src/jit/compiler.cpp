#include "sluice/jit/compiler.hpp"

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <mutex>

#include "core/fail.hpp"
#include "jit/disk_cache.hpp"
#include "jit/includes.hpp"
#include "jit/nvrtc.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {

class detail::CompilerState {
 public:
  explicit CompilerState(DiskCache cache) : cache(std::move(cache)) {}

  const DiskCache cache;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> misses = 0;
};

namespace {

namespace fs = std::filesystem;

/// Part of every key: raise it when entries or our own NVRTC options change.
constexpr const char* kCacheVersion = "2";

fs::path default_cache_directory() {
  for (const auto& [variable, below] : {std::pair{"SLUICE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "sluice"},
                                        {"HOME", ".cache/sluice"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return ".sluice-cache";
}

int64_t default_cache_bytes() {
  const char* value = std::getenv("SLUICE_CACHE_MAX_BYTES");
  const std::string_view text = value != nullptr ? value : "";
  if (text.empty()) return int64_t{1} << 30;
  int64_t bytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), bytes);
  require(error == std::errc() && *end == '\0' && bytes >= 0,
          "SLUICE_CACHE_MAX_BYTES: expected a number of bytes, got '", text, "'");
  return bytes;
}

DiskCache make_cache(const CompilerOptions& options) {
  const int64_t bytes = options.max_cache_bytes ? *options.max_cache_bytes : default_cache_bytes();
  require(bytes >= 0, "max_cache_bytes: expected 0 or more, got ", bytes);
  return {options.cache_directory.empty() ? default_cache_directory() : options.cache_directory,
          bytes};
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

std::string serialize(const Binary& binary) {
  std::string record;
  append_field(record, binary.image);
  append_field(record, binary.log);
  for (const auto& [name, symbol] : binary.symbols) {
    append_field(record, name);
    append_field(record, symbol);
  }
  return record;
}

Binary deserialize(std::string_view record) {
  Binary binary{.image = take_field(record), .log = take_field(record)};
  while (!record.empty()) {
    std::string& symbol = binary.symbols[take_field(record)];
    symbol = take_field(record);
  }
  return binary;
}

/// Nothing, if not all that affects the result is known.
std::optional<std::string> cache_key(const Source& source, const std::string& architecture) {
  const auto files = included_files(source, nvrtc::include_directories());
  if (!files) return std::nullopt;
  std::string record;
  const auto append_list = [&](const std::vector<std::string>& fields) {
    append_field(record, std::to_string(fields.size()));
    for (const std::string& field : fields) append_field(record, field);
  };
  append_list({kCacheVersion, nvrtc::identity(), architecture, source.name, source.text});
  append_list(source.options);
  append_list(source.instantiations);
  append_list(*files);
  for (const auto& [name, text] : source.headers) {
    append_field(record, name);
    append_field(record, text);
  }
  return content_hash(record);
}

/// NVRTC takes C strings, and would silently drop what follows a NUL.
void require_text(const char* field, const std::string& text) {
  require(text.find('\0') == std::string::npos, field, ": expected text, got a NUL at byte ",
          text.find('\0'));
}

void validate(const Source& source, const std::string& architecture) {
  require(architecture.starts_with("sm_") || architecture.starts_with("compute_"),
          "architecture: expected one like sm_90a or compute_90, got '", architecture, "'");
  require_text("architecture", architecture);
  require_text("name", source.name);
  require_text("text", source.text);
  for (const auto& [name, text] : source.headers) {
    require_text("headers", name);
    require_text("headers", text);
  }
  for (const std::string& option : source.options) require_text("options", option);
  for (const std::string& name : source.instantiations) require_text("instantiations", name);
}

struct SharedCompiler {
  std::mutex mutex;
  std::optional<Compiler> compiler;
};

SharedCompiler& shared_compiler() {
  static auto* const shared = new SharedCompiler;
  return *shared;
}

}  // namespace

Compiler::Compiler(const CompilerOptions& options)
    : Handle(std::make_shared<detail::CompilerState>(make_cache(options))) {}

Compiler Compiler::shared() {
  auto& [mutex, compiler] = shared_compiler();
  const std::lock_guard lock(mutex);
  return compiler ? *compiler : compiler.emplace();
}

void Compiler::set_shared(const Compiler& compiler) {
  const std::lock_guard lock(shared_compiler().mutex);
  shared_compiler().compiler = compiler;
}

std::string Compiler::version() { return nvrtc::version(); }

Binary Compiler::compile(const Source& source, const std::string& architecture) const {
  validate(source, architecture);
  const auto key = cache_key(source, architecture);
  if (const auto entry = key ? backend().cache.load(*key) : std::nullopt) {
    ++backend().hits;
    return deserialize(*entry);
  }
  ++backend().misses;
  Binary binary = nvrtc::compile(source, architecture);
  // A header may have been edited meanwhile.
  if (key && key == cache_key(source, architecture)) backend().cache.store(*key, serialize(binary));
  return binary;
}

Module Compiler::load(const Context& context, const Source& source) const {
  if (context.device().is_host()) return {context, {}};  // Refused, without compiling first.
  return {context, compile(source, context.properties().architecture())};
}

const fs::path& Compiler::cache_directory() const { return backend().cache.directory(); }

CacheStatistics Compiler::statistics() const {
  return {backend().hits, backend().misses, backend().cache.size_bytes()};
}

}  // namespace sluice
