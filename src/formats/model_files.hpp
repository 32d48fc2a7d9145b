#pragma once

#include <vector>

#include "formats/conventions.hpp"
#include "formats/json.hpp"
#include "formats/safetensors.hpp"

namespace sluice {

constexpr std::string_view kWeightsFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr std::string_view kConfigFile = "config.json";

/// Where producers kept their settings before config.json had a place for them.
struct SideConfig {
  std::string_view file;
  std::string_view method;
};
inline constexpr auto kSideConfigs = std::to_array<SideConfig>({{"hf_quant_config.json", kModelOpt},
                                                                {"quantize_config.json", kGptq},
                                                                {"quant_config.json", kAwq}});

/// The files of a checkpoint and their tensors, before any meaning is given to them.
struct ModelFiles {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> paths;
  std::vector<MappedFile> mappings;  ///< One for each path.
  TensorTable tensors;
  std::string config_text;                                    ///< Empty if there is no such file.
  std::map<std::string_view, std::string> side_config_texts;  ///< By file, for those that exist.
};

/// Finds and maps the files of a folder, or one file.
ModelFiles open_model_files(const std::filesystem::path& path);

/// The text of a folder's config.json, parsed. Null if it is empty.
Json parse_config(const std::filesystem::path& folder, std::string_view text);

/// Throws InvalidArgument if the model has no such tensor.
const StoredTensor& stored_tensor(const ModelFiles& model, std::string_view name);

/// A view that keeps its file mapped. Throws Unsupported if no view can describe the tensor.
TensorView tensor_view(const ModelFiles& model, std::string_view name);

/// The names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

}  // namespace sluice
