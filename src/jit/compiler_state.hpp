#pragma once

#include <atomic>

#include "jit/disk_cache.hpp"
#include "sluice/jit/compiler.hpp"

namespace sluice::detail {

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

  const DiskCache cache;
  const bool background;
  const bool line_info;
  const std::filesystem::path dump_directory;
  const std::filesystem::path nvdisasm;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> misses = 0;
};

}  // namespace sluice::detail
