#pragma once

#include <string>

#include "sluice/jit/compiler.hpp"

namespace sluice::nvrtc {

/// Each loads NVRTC on first use, and throws NoCompiler without it.
std::string version();

/// Differs between any two builds of NVRTC, and is the same for one build on any machine.
const std::string& identity();

Binary compile(const Source& source, const std::string& architecture);

}  // namespace sluice::nvrtc
