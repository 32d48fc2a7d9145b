#pragma once

#include <vector>

#include "formats/conventions.hpp"
#include "formats/json.hpp"
#include "formats/model_files.hpp"

namespace sluice {

/// The conventions that a model's configs announce; none for a plain model or a bare file. Throws
/// InvalidFile, naming the config, for a scheme or a setting that Sluice does not read.
std::vector<Convention> declared_conventions(const ModelFiles& model);

/// Removes those settings from the contents of a config.json.
void erase_quantization_config(Json& config);

}  // namespace sluice
