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
  /// A plan's constructor leaves kernels that are not in the cache to background threads, and a
  /// kernel's first launch waits for it. With false, the constructor waits for them all. By default
  /// $SLUICE_BACKGROUND_COMPILE, else true.
  std::optional<bool> background{};
  /// Keeps source lines in every kernel, for Nsight Compute and compute-sanitizer. By default
  /// $SLUICE_LINE_INFO, else false.
  std::optional<bool> line_info{};
  /// Unless empty, every kernel is compiled anew and leaves its source, PTX and cubin in a folder
  /// under this one. By default $SLUICE_DUMP_DIR.
  std::filesystem::path dump_directory{};
  /// Unless empty, this program adds the SASS there. A bare name is looked for in $PATH. By default
  /// $SLUICE_NVDISASM.
  std::filesystem::path nvdisasm{};
};

struct CacheStatistics {
  int64_t hits = 0;
  int64_t misses = 0;      ///< Compilations, counted when they are asked for.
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

/// Waits for the kernels that living plans are still compiling, and loads them, so that no later
/// `execute` of those plans waits. Throws the first error.
void wait_for_kernels();

}  // namespace sluice
