#pragma once

#include <string_view>

#include "sluice/formats/convert.hpp"

// A checkpoint does not say what its layers are, so their roles are told from their usual names.

namespace sluice {

/// The part of a layer's name that marks a vision or audio tower. Else empty.
std::string_view find_tower(std::string_view layer);

/// Whether a layer would be a Conv1D in a model of the GPT-2 family.
bool has_conv1d_name(std::string_view layer);

}  // namespace sluice
