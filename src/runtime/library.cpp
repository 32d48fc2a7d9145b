#include "runtime/library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "core/fail.hpp"
#include "sluice/runtime/search_paths.hpp"

#ifdef __linux__
#include <link.h>
#endif

namespace sluice {
namespace {

namespace fs = std::filesystem;

/// The folders in an environment variable, then those that were added.
class SearchPath {
 public:
  explicit SearchPath(const char* variable) : variable_(variable) {}

  void add(const fs::path& directory) {
    std::error_code ignored;
    require(fs::is_directory(directory, ignored), "directory: expected a folder, got ", directory);
    const fs::path absolute = fs::absolute(directory);
    const std::lock_guard lock(mutex_);
    if (std::ranges::count(added_, absolute) == 0) added_.push_back(absolute);
  }

  std::vector<fs::path> directories() {
    std::vector<fs::path> all;
    const char* value = std::getenv(variable_);
    std::istringstream list(value != nullptr ? value : "");
    for (std::string entry; std::getline(list, entry, ':');) {
      if (!entry.empty()) all.emplace_back(entry);
    }
    const std::lock_guard lock(mutex_);
    all.insert(all.end(), added_.begin(), added_.end());
    return all;
  }

 private:
  const char* variable_;
  std::mutex mutex_;
  std::vector<fs::path> added_;
};

SearchPath& library_path() {
  static auto* const path = new SearchPath("SLUICE_CUDA_LIBRARY_DIR");
  return *path;
}

SearchPath& include_path() {
  static auto* const path = new SearchPath("SLUICE_CUDA_INCLUDE_DIR");
  return *path;
}

}  // namespace

void add_library_directory(const fs::path& directory) { library_path().add(directory); }

void add_include_directory(const fs::path& directory) { include_path().add(directory); }

std::vector<fs::path> chosen_include_directories() { return include_path().directories(); }

std::vector<fs::path> Library::candidates(const std::string& soname) {
  std::vector<fs::path> directories = library_path().directories();
  std::ranges::move(SearchPath("LD_LIBRARY_PATH").directories(), std::back_inserter(directories));
  const fs::path built_with = SLUICE_BUILD_CUDA_LIBRARY_DIR;
  if (!built_with.empty()) directories.push_back(built_with);
  std::vector<fs::path> files;
  for (const fs::path& directory : directories) {
    std::error_code ignored;
    if (fs::exists(directory / soname, ignored)) files.push_back(fs::absolute(directory / soname));
  }
  return files;
}

Library::Library(const std::string& soname, ErrorCode missing, const std::string& advice)
    : missing_(missing), advice_(advice) {
#ifndef __linux__
  fail(ErrorCode::Unsupported, "CUDA needs Linux; use Context::host() on this system");
#endif
  std::vector<fs::path> files = candidates(soname);
  files.emplace_back(soname);
  for (const fs::path& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  fail(missing, advice, " (", dlerror(), ")");
}

Library::Symbol Library::operator[](const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) fail(missing_, advice_, " (", path().string(), " lacks ", symbol, ")");
  return {address};
}

fs::path Library::path() const {
#ifdef __linux__
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0) return map->l_name;
#endif
  return {};
}

}  // namespace sluice
