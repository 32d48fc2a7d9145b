#pragma once

#include <string>

#include "sluice/jit/compiler.hpp"

namespace sluice::nvrtc {

// Each throws NoCompiler without NVRTC.

std::string version();

/// Differs between any two builds of NVRTC, and is the same for one build on any machine. Like the
/// next, it only finds the library: a warm cache need not pay for loading it.
const std::string& identity();

/// Where CUDA's headers are looked for.
std::vector<std::filesystem::path> include_directories();

struct Output {
  Binary binary;
  std::string ptx;
};

Output compile(const Source& source, const std::string& architecture, bool line_info);

}  // namespace sluice::nvrtc
