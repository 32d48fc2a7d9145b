#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/handle.hpp"
#include "sluice/runtime/module.hpp"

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
  /// NVRTC's options, one each, such as "-DTILE=64" or "-I/my/headers".
  std::vector<std::string> options{};
  /// Kernels and variables that are not extern "C", such as "scale<float, 4>". A module knows each
  /// by this spelling.
  std::vector<std::string> instantiations{};
};

struct CompilerOptions {
  /// By default $SLUICE_CACHE_DIR, else sluice in $XDG_CACHE_HOME or ~/.cache.
  std::filesystem::path cache_directory{};
  /// Past it the least recently used entries go; 0 stores nothing. By default
  /// $SLUICE_CACHE_MAX_BYTES, else 1 GiB.
  std::optional<int64_t> max_cache_bytes{};
};

struct CacheStatistics {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t size_bytes = 0;  ///< Of the entries in the folder, whoever stored them.
};

/// NVRTC behind a disk cache. It needs no GPU, and is safe across threads and processes.
class Compiler : public detail::Handle<detail::CompilerState> {
 public:
  explicit Compiler(const CompilerOptions& options = {});

  /// The compiler that plans use. It starts with the default options.
  static Compiler shared();
  static void set_shared(const Compiler& compiler);

  /// NVRTC's version, such as "13.0". Throws NoCompiler.
  static std::string version();

  /// A cubin for an architecture like "sm_90a", or PTX for one like "compute_90". Throws
  /// CompileFailed with the log.
  [[nodiscard]] Binary compile(const Source& source, const std::string& architecture) const;

  /// Compiles for the context's device, and loads the result.
  [[nodiscard]] Module load(const Context& context, const Source& source) const;

  [[nodiscard]] const std::filesystem::path& cache_directory() const;
  [[nodiscard]] CacheStatistics statistics() const;
};

}  // namespace sluice
