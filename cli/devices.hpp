#pragma once

#include <string>

#include "sluice/runtime/context.hpp"

namespace sluice::cli {

/// The context that --device names: "host", "cuda" or "cuda:N".
Context open_context(const std::string& device);

}  // namespace sluice::cli
