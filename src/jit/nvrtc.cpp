#include "jit/nvrtc.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <memory>

#include "core/fail.hpp"
#include "runtime/library.hpp"

namespace sluice::nvrtc {
namespace {

#define SLUICE_NVRTC_FUNCTIONS(X) \
  X(nvrtcCompileProgram)          \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcGetCUBIN)                \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcVersion)

struct Api {
  Api() {
    const Library library(
        "libnvrtc.so.13", ErrorCode::NoCompiler,
        "NVRTC 13 was not found: install the CUDA 13 toolkit or the "
        "nvidia-cuda-nvrtc wheel, and set SLUICE_CUDA_LIBRARY_DIR to its lib folder");
#define SLUICE_BIND(name) library.bind(name, #name);
    SLUICE_NVRTC_FUNCTIONS(SLUICE_BIND)
#undef SLUICE_BIND
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    version = concat(major, ".", minor);
    // The version has no patch level; the file's size tells patches apart.
    std::error_code ignored;
    identity = concat(version, " ", std::filesystem::file_size(library.path(), ignored));
    // NVRTC opens this by name, which fails in a folder that is not on the loader's path.
    dlopen((library.path().parent_path() / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_LAZY);
  }

#define SLUICE_DECLARE(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  SLUICE_NVRTC_FUNCTIONS(SLUICE_DECLARE)
#undef SLUICE_DECLARE
  std::string version;
  std::string identity;
};

const Api& api() {
  static const auto* const instance = new Api;
  return *instance;
}

class Program {
 public:
  explicit Program(const Source& source) : name_(source.name) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const auto& [name, text] : source.headers) {
      names.push_back(name.c_str());
      texts.push_back(text.c_str());
    }
    check(api().nvrtcCreateProgram(&raw_, source.text.c_str(), source.name.c_str(),
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  }
  ~Program() { api().nvrtcDestroyProgram(&raw_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  void compile(const std::vector<std::string>& options) {
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const nvrtcResult status =
        api().nvrtcCompileProgram(raw_, static_cast<int>(pointers.size()), pointers.data());
    if (status != NVRTC_SUCCESS) check(status, "\n" + log());
  }

  [[nodiscard]] std::string log() const {
    return read(api().nvrtcGetProgramLogSize, api().nvrtcGetProgramLog).c_str();  // Up to its NUL.
  }
  [[nodiscard]] std::string cubin() const {
    return read(api().nvrtcGetCUBINSize, api().nvrtcGetCUBIN);
  }

 private:
  void check(nvrtcResult status, const std::string& detail = "") const {
    if (status == NVRTC_SUCCESS) return;
    fail(status == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorCode::OutOfMemory : ErrorCode::CompileFailed,
         name_, ": ", api().nvrtcGetErrorString(status), detail);
  }

  std::string read(decltype(Api::nvrtcGetCUBINSize) get_size,
                   decltype(Api::nvrtcGetCUBIN) get) const {
    size_t size = 0;
    check(get_size(raw_, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get(raw_, bytes.data()));
    return bytes;
  }

  std::string name_;
  nvrtcProgram raw_ = nullptr;
};

}  // namespace

std::string version() { return api().version; }

const std::string& identity() { return api().identity; }

Binary compile(const Source& source, const std::string& architecture) {
  // NVRTC's own cache would start the driver, and store everything a second time.
  std::vector<std::string> options{"--gpu-architecture=" + architecture, "--no-cache"};
  const auto sets_standard = [](const std::string& option) {
    return option.starts_with("--std") || option.starts_with("-std");
  };
  if (std::none_of(source.options.begin(), source.options.end(), sets_standard)) {
    options.emplace_back("--std=c++20");
  }
  options.insert(options.end(), source.options.begin(), source.options.end());
  Program program(source);
  program.compile(options);
  return {.image = program.cubin(), .log = program.log()};
}

}  // namespace sluice::nvrtc
