#include "formats/model_files.hpp"

#include <set>

namespace sluice {
namespace {

namespace fs = std::filesystem;

/// True for a broken link too, so that opening it reports the cause.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string read_if_present(const fs::path& path) {
  if (!is_present(path)) return {};
  // One byte over the limit is enough for the parser to refuse it.
  return std::string(MappedFile(path).bytes().substr(0, kMaxJsonBytes + 1));
}

TensorTable add_file(ModelFiles& model, const fs::path& path) {
  TensorTable tensors = read_safetensors(path, model.mappings.emplace_back(path));
  for (auto& [name, tensor] : tensors) tensor.info.file = model.paths.size();
  model.paths.push_back(path);
  return tensors;
}

/// Judged by the name alone: the Hugging Face cache links every file to a place outside its folder.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

/// Whether the folder's index makes model.safetensors one shard of several. Any other index beside
/// that file was left behind by an earlier form of the model.
bool index_extends_weights_file(const fs::path& folder) {
  const fs::path path = folder / kIndexFile;
  if (!is_present(path)) return false;
  const Json index = parse_json_object(path, MappedFile(path).bytes());
  const Json& weight_map = member(index, "weight_map");
  const auto is_weights_file = [](const Json& shard) {
    return shard.is_string() &&
           fs::path(shard.get<std::string>()).lexically_normal() == kWeightsFile;
  };
  return std::ranges::any_of(weight_map, is_weights_file) &&
         !std::ranges::all_of(weight_map, is_weights_file);
}

void add_shards(ModelFiles& model, const fs::path& index_path) {
  const Json index = parse_json_object(index_path, MappedFile(index_path).bytes());
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) {
    fail_file(index_path, "expected a weight_map that names the file of each tensor");
  }
  std::set<std::string> shards;
  for (const Json& shard : weight_map) {
    if (!shard.is_string() || (shards.insert(shard).second && !stays_in_folder(shard))) {
      fail_file(index_path, "weight_map: expected names of files within the folder, got ",
                describe(shard));
    }
  }
  // Before any header is read, which takes a while in a model of many shards.
  for (const std::string& shard : shards) {
    if (!is_present(model.folder / shard)) {
      fail_file(model.folder / shard, "this shard is missing, though ",
                index_path.filename().string(), " lists it");
    }
  }
  for (const std::string& shard : shards) {
    const fs::path path = model.folder / shard;
    TensorTable tensors = add_file(model, path);
    // Where shards repeat a tensor, the index says which one counts.
    std::erase_if(tensors, [&](const auto& entry) {
      const Json& listed = member(weight_map, entry.first);
      return !listed.is_null() && listed != shard;
    });
    model.tensors.merge(tensors);
    if (!tensors.empty()) {
      fail_file(path, "tensor '", excerpt(tensors.begin()->first), "' is in another shard too");
    }
  }
  for (const auto& [name, shard] : weight_map.items()) {
    if (!model.tensors.contains(name)) {
      fail_file(model.folder / shard.get<std::string>(), "tensor '", excerpt(name),
                "' is missing, though ", index_path.filename().string(), " places it here");
    }
  }
}

/// The weights file or the index that stands for a folder.
fs::path find_entry_file(const fs::path& folder) {
  for (const std::string_view name : {kWeightsFile, kIndexFile}) {
    if (is_present(folder / name)) return folder / name;
  }
  const std::vector<std::string> names = list_folder(folder);
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return name.ends_with(ending) && !name.starts_with('.');
    });
    if (found.empty()) continue;
    const bool is_shard = found[0].find("-of-") != std::string::npos;
    if (found.size() == 1 && !is_shard) return folder / found[0];
    fail_file(folder / kIndexFile, "missing, so it is unknown which files belong with ", found[0]);
  }
  fail_file(folder, "expected ", kWeightsFile, " or ", kIndexFile,
            " in this folder, found no safetensors file");
}

/// OWNER/NAME, where there is no folder OWNER.
bool looks_like_hub_name(const fs::path& path) {
  std::error_code ignored;
  return path.is_relative() && std::ranges::distance(path) == 2 &&
         fs::status(path.parent_path(), ignored).type() == fs::file_type::not_found;
}

}  // namespace

ModelFiles open_model_files(const fs::path& path) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  if (looks_like_hub_name(path)) {
    fail(ErrorCode::Io, path.string(),
         ": cannot open: there is no such folder. If it is on the Hugging Face Hub, fetch it with "
         "`hf download`");
  }
  fs::path entry = is_folder ? find_entry_file(path) : path;
  if (entry.filename() == kWeightsFile && index_extends_weights_file(entry.parent_path())) {
    entry.replace_filename(kIndexFile);
  }
  const bool is_index = entry.string().ends_with(".index.json");

  ModelFiles model;
  model.folder = entry.has_parent_path() ? entry.parent_path() : ".";
  if (is_index) {
    add_shards(model, entry);
  } else {
    model.tensors = add_file(model, entry);
  }
  if (is_folder || is_index || entry.filename() == kWeightsFile) {
    model.config_text = read_if_present(model.folder / kConfigFile);
    for (const SideConfig& side : kSideConfigs) {
      std::string text = read_if_present(model.folder / side.file);
      if (!text.empty()) model.side_config_texts[side.file] = std::move(text);
    }
  }
  return model;
}

Json parse_config(const fs::path& folder, std::string_view text) {
  return text.empty() ? Json() : parse_json_object(folder / kConfigFile, text);
}

const StoredTensor& stored_tensor(const ModelFiles& model, std::string_view name) {
  const auto found = model.tensors.find(name);
  require(found != model.tensors.end(), model.folder.native(), ": no tensor is named '", name, "'");
  return found->second;
}

TensorView tensor_view(const ModelFiles& model, std::string_view name) {
  const auto& [info, bytes] = stored_tensor(model, name);
  const std::optional<DType> dtype = dtype_of(info);
  if (!dtype || info.shape.size() > Dims::kMaxRank) {
    fail(ErrorCode::Unsupported, "tensor '", excerpt(name), "': a view cannot describe ", info);
  }
  return TensorView::contiguous(bytes.data(), *dtype, Dims(info.shape), Device::host(),
                                model.mappings[info.file].lease(bytes));
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail_io(folder, "list", error.value());
  std::ranges::sort(names);
  return names;
}

}  // namespace sluice
