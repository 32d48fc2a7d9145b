#pragma once

// What each producer's settings declare. All throw InvalidFile, naming `file`, for what Sluice does
// not read.

#include <vector>

#include "formats/conventions.hpp"
#include "formats/json.hpp"

namespace sluice {

using Conventions = std::vector<Convention>;

/// By the settings' own quant_method or, where they name none, by `default_method`.
Conventions read_settings(const std::filesystem::path& file, const Json& settings,
                          std::string_view default_method);

/// What compressed-tensors says of the weights of a format that Sluice writes.
Json weight_settings(WeightFormat format);

}  // namespace sluice
