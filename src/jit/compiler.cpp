#include "sluice/jit/compiler.hpp"

#include <charconv>
#include <cstdlib>
#include <mutex>

#include "core/fail.hpp"
#include "jit/compiler_state.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

/// Part of every key: raise it when entries or our own NVRTC options change.
constexpr const char* kCacheVersion = "3";

/// Empty if it is not set.
std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool switch_or(std::optional<bool> chosen, const char* variable, bool otherwise) {
  const std::string_view text = environment(variable);
  if (chosen || text.empty()) return chosen.value_or(otherwise);
  require(text == "0" || text == "1", variable, ": expected 0 or 1, got '", text, "'");
  return text == "1";
}

fs::path path_or(const fs::path& chosen, const char* variable) {
  return chosen.empty() ? environment(variable) : chosen;
}

fs::path default_cache_directory() {
  for (const auto& [variable, below] : {std::pair{"SLUICE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "sluice"},
                                        {"HOME", ".cache/sluice"}}) {
    if (const fs::path root = environment(variable); !root.empty()) return root / below;
  }
  return ".sluice-cache";
}

int64_t default_cache_bytes() {
  const std::string_view text = environment("SLUICE_CACHE_MAX_BYTES");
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

detail::CompilerState::CompilerState(const CompilerOptions& options)
    : cache(make_cache(options)),
      background(switch_or(options.background, "SLUICE_BACKGROUND_COMPILE", true)),
      line_info(switch_or(options.line_info, "SLUICE_LINE_INFO", false)),
      dump_directory(path_or(options.dump_directory, "SLUICE_DUMP_DIR")),
      nvdisasm(path_or(options.nvdisasm, "SLUICE_NVDISASM")) {}

std::optional<std::string> detail::CompilerState::key(const Source& source,
                                                      const std::string& architecture) const {
  validate(source, architecture);
  const auto files = included_files(source, nvrtc::include_directories());
  if (!files) return std::nullopt;
  std::string record;
  const auto append_list = [&](const std::vector<std::string>& fields) {
    append_field(record, std::to_string(fields.size()));
    for (const std::string& field : fields) append_field(record, field);
  };
  append_list({kCacheVersion, nvrtc::identity(), architecture, line_info ? "line info" : "",
               source.name, source.text});
  append_list(source.options);
  append_list(source.instantiations);
  append_list(*files);
  for (const auto& [name, text] : source.headers) {
    append_field(record, name);
    append_field(record, text);
  }
  return record;
}

std::optional<Binary> detail::CompilerState::find(const std::optional<std::string>& key) {
  // An entry has no PTX to dump.
  const auto entry = key && dump_directory.empty() ? cache.load(*key) : std::nullopt;
  if (!entry) return std::nullopt;
  ++hits;
  return deserialize(*entry);
}

Binary detail::CompilerState::build(const Source& source, const std::string& architecture,
                                    const std::optional<std::string>& key) const {
  nvrtc::Output output = nvrtc::compile(source, architecture, line_info);
  // A header may have been edited meanwhile.
  if (key && key == this->key(source, architecture)) cache.store(*key, serialize(output.binary));
  if (!dump_directory.empty()) dump(source, output);
  return std::move(output.binary);
}

Compiler::Compiler(const CompilerOptions& options)
    : Handle(std::make_shared<detail::CompilerState>(options)) {}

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
  detail::CompilerState& state = backend();
  const auto key = state.key(source, architecture);
  if (auto binary = state.find(key)) return *std::move(binary);
  ++state.misses;
  return state.build(source, architecture, key);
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
