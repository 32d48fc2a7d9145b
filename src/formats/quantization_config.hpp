#pragma once

#include "formats/json.hpp"

namespace sluice {

/// Removes the quantisation settings from the contents of a config.json.
void erase_quantization_config(Json& config);

}  // namespace sluice
