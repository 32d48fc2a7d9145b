#include <algorithm>
#include <set>

#include "jit/compiler_state.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlanks = " \t";

bool skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

void skip_blanks(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
}

/// The values of an option, as "-Ivalue", "-I=value", "-I value" or in the next entry.
std::vector<std::string> values_of(const std::vector<std::string>& options,
                                   std::string_view short_name, std::string_view long_name) {
  std::vector<std::string> values;
  for (size_t index = 0; index < options.size(); ++index) {
    std::string_view option = options[index];
    skip_blanks(option);
    if (!skip(option, short_name) && !skip(option, long_name)) continue;
    skip(option, "=");
    skip_blanks(option);
    if (option.empty() && index + 1 < options.size()) option = options[++index];
    if (skip(option, "\"")) option = option.substr(0, option.find('"'));
    values.emplace_back(option);
  }
  return values;
}

class Scanner {
 public:
  Scanner(const Source& source, const std::vector<fs::path>& cuda_directories)
      : source_(source), cuda_directories_(cuda_directories) {
    for (std::string& value : values_of(source.options, "-I", "--include-path")) {
      own_directories_.emplace_back(std::move(value));
    }
    for (const std::string& name : values_of(source.options, "-include", "--pre-include")) {
      follow(name, {}, kUsers);
    }
    scan(source.text, fs::path(source.name).parent_path(), kUsers);
  }

  std::vector<std::string> files;
  bool complete = true;

 private:
  /// CUDA's own headers change only all together, so one that a macro hides is no risk.
  enum Origin { kUsers, kCudas };

  void scan(std::string_view text, const fs::path& folder, Origin origin) {
    constexpr std::string_view kWord = "include";
    for (size_t at = text.find(kWord); at != text.npos; at = text.find(kWord, at + 1)) {
      const std::string_view before = text.substr(0, at);
      const std::string_view lead = before.substr(0, before.find_last_not_of(" \t\r\n\\") + 1);
      const bool is_test = before.ends_with("__has_");
      const bool is_directive = lead.ends_with('#') || lead.ends_with("%:") || lead.ends_with("*/");
      if (!is_test && !is_directive) continue;

      std::string_view rest = text.substr(at + kWord.size());
      skip(rest, "_next");
      skip_blanks(rest);
      if (is_test && !skip(rest, "(")) continue;
      skip_blanks(rest);
      if (skip(rest, "\"") || skip(rest, "<")) {
        follow(std::string(rest.substr(0, rest.find_first_of("\">\n"))), folder, origin);
      } else if (origin == kUsers) {
        complete = false;
      }
    }
  }

  void follow(const std::string& name, const fs::path& folder, Origin origin) {
    // The compiler matches named headers by spelling, or from the including header's folder.
    if (follow_named(name)) return;
    follow_named((folder / name).lexically_normal());
    // Every match counts, so the compiler's order of search need not be repeated here.
    follow_file(name, folder / name, origin);
    for (const fs::path& directory : own_directories_) follow_file(name, directory / name, kUsers);
    for (const fs::path& directory : cuda_directories_) follow_file(name, directory / name, kCudas);
  }

  bool follow_named(const std::string& name) {
    const auto header = source_.headers.find(name);
    if (header == source_.headers.end()) return false;
    if (seen_names_.insert(name).second) scan(header->second, fs::path(name).parent_path(), kUsers);
    return true;
  }

  void follow_file(const std::string& name, const fs::path& file, Origin origin) {
    std::error_code ignored;
    if (!tried_.insert(file).second || !fs::is_regular_file(file, ignored)) return;
    // By the real folder, or headers that include each other through ".." would never end.
    const fs::path folder = fs::weakly_canonical(fs::absolute(file).parent_path(), ignored);
    const auto [entry, is_new] = texts_.try_emplace(folder / file.filename());
    if (is_new) entry->second = read_file(file);
    // CUDA's headers may be found twice on one machine and once on another.
    if (listed_.emplace(name, entry->second).second)
      files.insert(files.end(), {name, entry->second});
    if (is_new) scan(entry->second, folder, origin);
  }

  const Source& source_;
  const std::vector<fs::path>& cuda_directories_;
  std::vector<fs::path> own_directories_;
  std::set<std::string> seen_names_;
  std::set<fs::path> tried_;
  std::map<fs::path, std::string> texts_;
  std::set<std::pair<std::string, std::string_view>> listed_;
};

}  // namespace

std::optional<std::vector<std::string>> detail::included_files(
    const Source& source, const std::vector<fs::path>& cuda_directories) {
  Scanner scanner(source, cuda_directories);
  if (!scanner.complete) return std::nullopt;
  return std::move(scanner.files);
}

}  // namespace sluice
