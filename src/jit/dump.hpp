#pragma once

#include "jit/nvrtc.hpp"

namespace sluice {

/// Writes a kernel's source, named headers, PTX and cubin to a folder of its own under `directory`,
/// and its SASS if `nvdisasm` is not empty. Throws Io.
void dump_kernel(const std::filesystem::path& directory, const std::filesystem::path& nvdisasm,
                 const Source& source, const nvrtc::Output& output);

}  // namespace sluice
