#pragma once

#include <span>

#include "formats/conventions.hpp"
#include "formats/model_files.hpp"

namespace sluice {

/// The convention of each layer that holds a matrix.
using LayerTable = std::map<std::string, const Convention*, std::less<>>;

/// Groups tensors into layers, and checks their types and shapes. The tensors themselves tell which
/// of the `declared` conventions a layer follows, or with none declared, which of all. So a
/// config's patterns for targets and ignored layers need no evaluation.
LayerTable find_layers(const ModelFiles& model, std::span<const Convention> declared);

/// The matrix of a layer that has the tensors it needs. Its views keep the files mapped.
MatrixView layer_matrix(const ModelFiles& model, std::string_view layer,
                        const Convention& convention);

/// The tensors that `convention` needs for a layer, codes first, and the optional ones that it has.
std::vector<std::string> part_names(const ModelFiles& model, std::string_view layer,
                                    const Convention& convention);

inline std::string join_name(std::string_view layer, std::string_view suffix) {
  return std::string(layer).append(".").append(suffix);
}

/// Splits at the last dot. With no dot, the first half is empty.
inline std::pair<std::string_view, std::string_view> split_name(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {{}, name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

// A checkpoint does not say what its layers are, so their roles are told from their usual names.

/// The part of a layer's name that marks a vision or audio tower. Else empty.
std::string_view find_tower(std::string_view layer);

/// Whether a layer would be a Conv1D in a model of the GPT-2 family.
bool has_conv1d_name(std::string_view layer);

}  // namespace sluice
