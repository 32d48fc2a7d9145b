#pragma once

#include "formats/conventions.hpp"
#include "formats/quantization_plan.hpp"

namespace sluice {

/// The names and types of a quantised layer's tensors. For gpt-oss's blocks there is no such layer.
Convention written_convention(const QuantizationPlan& plan);

/// The scheme as its config names it.
std::string_view written_method(const QuantizationPlan& plan);

/// The quantization_config of the folder's config.json.
Json written_settings(const QuantizationPlan& plan);

}  // namespace sluice
