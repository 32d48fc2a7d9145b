#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "sluice/core/handle.hpp"

namespace sluice {

namespace detail {
class CompilerState;
}

/// CUDA C++ to compile.
struct Source {
  std::string name = "kernel.cu";  ///< Shown in the compiler's log.
  std::string text{};
  /// Texts by the names under which they are included.
  std::map<std::string, std::string> headers{};
  /// NVRTC's options, one each, such as "-DTILE=64".
  std::vector<std::string> options{};
};

struct Binary {
  std::string image{};  ///< A cubin.
  std::string log{};    ///< Warnings.
};

struct CompilerOptions {
  /// By default $SLUICE_CACHE_DIR, else sluice in $XDG_CACHE_HOME or ~/.cache.
  std::filesystem::path cache_directory{};
};

struct CacheStatistics {
  int64_t hits = 0;
  int64_t misses = 0;
};

/// NVRTC behind a disk cache. It needs no GPU, and is safe across threads and processes.
class Compiler : public detail::Handle<detail::CompilerState> {
 public:
  explicit Compiler(const CompilerOptions& options = {});

  /// The compiler that plans use, with the default options.
  static const Compiler& shared();

  /// NVRTC's version, such as "13.0". Throws NoCompiler.
  static std::string version();

  /// `architecture` is like "sm_90a". Throws CompileFailed with the log.
  [[nodiscard]] Binary compile(const Source& source, const std::string& architecture) const;

  [[nodiscard]] const std::filesystem::path& cache_directory() const;
  [[nodiscard]] CacheStatistics statistics() const;
};

}  // namespace sluice
