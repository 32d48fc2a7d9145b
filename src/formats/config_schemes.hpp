#pragma once

// What each producer's settings declare. All throw InvalidFile, naming the file, for what Sluice
// does not read, and for any setting that it does not know.

#include <vector>

#include "formats/model_files.hpp"
#include "formats/settings.hpp"

namespace sluice {

using Conventions = std::vector<Convention>;

/// The settings' own quant_method or, where they name none, `default_method`. It is in lower case,
/// and one name stands for all of a producer's.
std::string method_of(const Settings& settings, std::string_view default_method);

/// By that method.
Conventions read_settings(const Settings& settings, std::string_view default_method);

/// What compressed-tensors says of the weights of a format that Sluice writes.
Json weight_settings(WeightFormat format);

/// The conventions that a model's configs announce; none for a plain model or a bare file. Throws
/// InvalidFile, naming the config, for a scheme or a setting that Sluice does not read.
Conventions declared_conventions(const ModelFiles& model);

/// Removes those settings from the contents of a config.json.
void erase_quantization_config(Json& config);

}  // namespace sluice
