#pragma once

#include <string>
#include <string_view>

// A checkpoint does not say what its layers are, so their roles are told from their usual names.

namespace sluice {

/// What a matrix is, if that is a reason not to quantise it, such as "embedding". Else empty.
std::string_view protected_role(std::string_view layer);

/// How the `ignore` list of compressed-tensors should name a layer.
std::string ignore_entry(std::string_view layer);

/// The same text for all layers that engines join into one matrix, such as q, k and v.
std::string fusion_group(std::string_view layer);

/// Whether a layer is a Conv1D of the GPT-2 family, whose plain weight is stored as [K, N].
bool is_conv1d(std::string_view model_type, std::string_view layer);

}  // namespace sluice
