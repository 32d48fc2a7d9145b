#pragma once

#include <atomic>

#include "jit/disk_cache.hpp"
#include "jit/nvrtc.hpp"

namespace sluice::detail {

/// The spelling, then the text, of each file on disk that compiling `source` could read, given
/// CUDA's include folders. Conditions are not evaluated, so it may list more. No folder is named,
/// so it is the same on any machine. Nothing, if a macro hides the name of a file.
std::optional<std::vector<std::string>> included_files(
    const Source& source, const std::vector<std::filesystem::path>& cuda_directories);

/// A Compiler's options, with the environment's defaults filled in, and its cache.
class CompilerState {
 public:
  explicit CompilerState(const CompilerOptions& options);

  /// Checks the source, and lists all that affects its binary. Nothing, if that is not all known.
  [[nodiscard]] std::optional<std::string> key(const Source& source,
                                               const std::string& architecture) const;
  /// The binary, if it need not be compiled.
  std::optional<Binary> find(const std::optional<std::string>& key);
  /// Runs NVRTC, and stores the result.
  [[nodiscard]] Binary build(const Source& source, const std::string& architecture,
                             const std::optional<std::string>& key) const;
  /// Writes a kernel's source, named headers, PTX and cubin to a folder of its own under
  /// `dump_directory`, and its SASS if `nvdisasm` is not empty. Throws Io.
  void dump(const Source& source, const nvrtc::Output& output) const;

  const DiskCache cache;
  const bool background;
  const bool line_info;
  const std::filesystem::path dump_directory;
  const std::filesystem::path nvdisasm;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> misses = 0;
};

}  // namespace sluice::detail
