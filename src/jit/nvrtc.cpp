#include "jit/nvrtc.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <fstream>

#include "core/fail.hpp"
#include "runtime/library.hpp"

namespace sluice::nvrtc {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSoname = "libnvrtc.so.13";

Library open(const std::string& file) {
  return {file, ErrorCode::NoCompiler,
          "NVRTC 13 was not found: install the CUDA 13 toolkit or the nvidia-cuda-nvrtc wheel, and "
          "set SLUICE_CUDA_LIBRARY_DIR to its lib folder"};
}

const fs::path& library_file() {
  static const auto* const file = [] {
    const auto candidates = Library::candidates(kSoname);
    return new fs::path(candidates.empty() ? open(kSoname).path() : candidates.front());
  }();
  return *file;
}

struct Api {
  Api() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    version = concat(major, ".", minor);
    // NVRTC opens this by name, which fails in a folder that is not on the loader's path.
    dlopen((library.path().parent_path() / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_LAZY);
  }

  const Library library = open(library_file());
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SLUICE_BIND(name) decltype(&::name) name = library[#name]
  SLUICE_BIND(nvrtcAddNameExpression);
  SLUICE_BIND(nvrtcCompileProgram);
  SLUICE_BIND(nvrtcCreateProgram);
  SLUICE_BIND(nvrtcDestroyProgram);
  SLUICE_BIND(nvrtcGetCUBIN);
  SLUICE_BIND(nvrtcGetCUBINSize);
  SLUICE_BIND(nvrtcGetErrorString);
  SLUICE_BIND(nvrtcGetLoweredName);
  SLUICE_BIND(nvrtcGetPTX);
  SLUICE_BIND(nvrtcGetPTXSize);
  SLUICE_BIND(nvrtcGetProgramLog);
  SLUICE_BIND(nvrtcGetProgramLogSize);
  SLUICE_BIND(nvrtcVersion);
#undef SLUICE_BIND
  std::string version;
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

  void instantiate(const std::string& name) {
    check(api().nvrtcAddNameExpression(raw_, name.c_str()), " in instantiation '" + name + "'");
  }

  void compile(const std::vector<std::string>& options) {
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const nvrtcResult status =
        api().nvrtcCompileProgram(raw_, static_cast<int>(pointers.size()), pointers.data());
    if (status != NVRTC_SUCCESS) check(status, concat("\n", log()));
  }

  [[nodiscard]] std::string log() const {
    return read(api().nvrtcGetProgramLogSize, api().nvrtcGetProgramLog).c_str();  // Up to its NUL.
  }
  [[nodiscard]] std::string cubin() const {
    return read(api().nvrtcGetCUBINSize, api().nvrtcGetCUBIN);
  }
  [[nodiscard]] std::string ptx() const {
    return read(api().nvrtcGetPTXSize, api().nvrtcGetPTX).c_str();
  }
  [[nodiscard]] std::string symbol(const std::string& instantiation) const {
    const char* mangled = nullptr;
    check(api().nvrtcGetLoweredName(raw_, instantiation.c_str(), &mangled));
    return mangled;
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

// NVRTC's version has no patch level. The file's head has its build id and its layout.
const std::string& identity() {
  static const auto* const text = [] {
    std::string head(4096, '\0');
    std::ifstream(library_file(), std::ios::binary).read(head.data(), std::ssize(head));
    std::error_code ignored;
    return new std::string(concat(fs::file_size(library_file(), ignored), " ", head));
  }();
  return *text;
}

std::vector<fs::path> include_directories() {
  std::vector<fs::path> directories = chosen_include_directories();
  std::error_code ignored;
  const fs::path beside =
      fs::weakly_canonical(library_file().parent_path(), ignored).parent_path() / "include";
  // Distributions put libraries one level deeper, and headers among the system's own.
  directories.push_back(fs::exists(beside, ignored) ? beside : "/usr/include");
  for (size_t index = 0, count = directories.size(); index < count; ++index) {
    // Since CUDA 13 this holds libcu++, CUB and Thrust.
    const fs::path cccl = directories[index] / "cccl";
    if (fs::exists(cccl, ignored)) directories.push_back(cccl);
  }
  return directories;
}

Output compile(const Source& source, const std::string& architecture, bool line_info) {
  // NVRTC's own cache would start the driver, and store everything a second time.
  std::vector<std::string> options{"--gpu-architecture=" + architecture, "--no-cache"};
  const auto sets_standard = [](const std::string& option) {
    return option.starts_with("--std") || option.starts_with("-std");
  };
  if (std::none_of(source.options.begin(), source.options.end(), sets_standard)) {
    options.emplace_back("--std=c++20");
  }
  if (line_info) options.emplace_back("--generate-line-info");
  options.insert(options.end(), source.options.begin(), source.options.end());
  for (const fs::path& directory : include_directories()) {
    options.push_back("--include-path=" + directory.string());
  }
  Program program(source);
  for (const std::string& name : source.instantiations) program.instantiate(name);
  program.compile(options);

  Binary binary{.image = architecture.starts_with("sm_") ? program.cubin() : program.ptx(),
                .log = program.log()};
  if (binary.image.empty()) {
    fail(ErrorCode::CompileFailed, source.name, ": expected code for ", architecture,
         ", got none; check the options\n", binary.log);
  }
  for (const std::string& name : source.instantiations) binary.symbols[name] = program.symbol(name);
  return {std::move(binary), program.ptx()};
}

}  // namespace sluice::nvrtc
