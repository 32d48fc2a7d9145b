#pragma once

#include <string>
#include <string_view>

// A checkpoint does not say what its layers are, so their roles are told from their usual names.

namespace sluice {

/// What a matrix is, if that is a reason not to quantise it, such as "embedding". Else empty.
std::string_view protected_role(std::string_view layer);

/// The part of a layer's name that marks a vision or audio tower. Else empty.
std::string_view find_tower(std::string_view layer);

/// The same text for all layers that engines join into one matrix, such as q, k and v.
std::string fusion_group(std::string_view layer);

/// Whether a layer would be a Conv1D in a model of the GPT-2 family.
bool has_conv1d_name(std::string_view layer);

}  // namespace sluice
