#pragma once

#include <filesystem>

namespace sluice {

/// A folder with NVIDIA's libraries, such as nvidia/cu13/lib of the pip wheels. Searched after
/// $SLUICE_CUDA_LIBRARY_DIR and before the loader's path, for libraries that are not yet in use.
void add_library_directory(const std::filesystem::path& directory);

/// A folder with CUDA's headers, for every later compilation. Searched after a source's own -I
/// options and $SLUICE_CUDA_INCLUDE_DIR, and before the include folder beside NVRTC.
void add_include_directory(const std::filesystem::path& directory);

}  // namespace sluice
