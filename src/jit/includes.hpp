#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "sluice/jit/compiler.hpp"

namespace sluice {

/// The spelling, then the text, of each file on disk that compiling `source` could read, given
/// CUDA's include folders. Conditions are not evaluated, so it may list more. No folder is named,
/// so it is the same on any machine. Nothing, if a macro hides the name of a file.
std::optional<std::vector<std::string>> included_files(
    const Source& source, const std::vector<std::filesystem::path>& cuda_directories);

}  // namespace sluice
