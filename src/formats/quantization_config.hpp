#pragma once

#include <vector>

#include "formats/conventions.hpp"
#include "formats/json.hpp"
#include "formats/model_files.hpp"

namespace sluice {

/// Removes the quantisation settings from the contents of a config.json.
void erase_quantization_config(Json& config);

/// Declares, in compressed-tensors' terms, that the weights of all linear layers but the `ignored`
/// follow `convention`.
void set_quantization_config(Json& config, const Convention& convention,
                             const std::vector<std::string>& ignored);

}  // namespace sluice
