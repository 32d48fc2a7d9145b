#include "runtime/library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "core/fail.hpp"

#ifdef __linux__
#include <link.h>
#endif

namespace sluice {

Library::Library(const std::string& soname, ErrorCode missing, const std::string& advice)
    : missing_(missing), advice_(advice) {
#ifndef __linux__
  fail(ErrorCode::Unsupported, "CUDA needs Linux; use Context::host() on this system");
#endif
  std::vector<std::filesystem::path> directories{"", SLUICE_BUILD_CUDA_LIBRARY_DIR};
  if (const char* chosen = std::getenv("SLUICE_CUDA_LIBRARY_DIR")) {
    directories.insert(directories.begin(), chosen);
  }
  std::string cause;
  for (const auto& directory : directories) {
    handle_ = dlopen((directory / soname).c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (directory.empty()) cause = dlerror();
  }
  fail(missing, advice, " (", cause, ")");
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) fail(missing_, advice_, " (", path().string(), " lacks ", symbol, ")");
  return address;
}

std::filesystem::path Library::path() const {
#ifdef __linux__
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0) return map->l_name;
#endif
  return {};
}

}  // namespace sluice
