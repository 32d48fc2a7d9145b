#pragma once

// The process's compiler threads. They run NVRTC and write to the cache, and never call the driver.

#include <future>
#include <memory>

#include "sluice/jit/compiler.hpp"

namespace sluice {

/// `get()` compiles on the calling thread if no other has begun, and throws the compiler's error.
using Compilation = std::shared_future<Binary>;

/// A cache miss is queued, and is shared by all who ask for it meanwhile. It
/// is dropped if they all let go before it begins. Throws NoCompiler.
std::shared_ptr<const Compilation> start_compile(const Compiler& compiler, Source source,
                                                 const std::string& architecture);

/// Compiles in parallel, through the cache, and waits.
std::vector<Binary> compile_all(const Compiler& compiler, const std::vector<Source>& sources,
                                const std::string& architecture);

}  // namespace sluice
