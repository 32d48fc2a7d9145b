#include "sluice/formats/checkpoint.hpp"

#include <cmath>

#include "formats/layers.hpp"
#include "formats/quantization_config.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice {
namespace {

template <class Table>
std::vector<std::string> keys_of(const Table& table) {
  std::vector<std::string> keys;
  keys.reserve(table.size());
  for (const auto& entry : table) keys.push_back(entry.first);
  return keys;
}

}  // namespace

struct Checkpoint::State {
  ModelFiles model;
  LayerTable layers;

  [[nodiscard]] const Convention& convention(std::string_view layer) const {
    const auto found = layers.find(layer);
    require(found != layers.end(), model.folder.native(), ": no matrix is named '", layer, "'",
            layer.ends_with(".weight") ? "; leave out '.weight'" : "");
    return *found->second;
  }
};

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  auto state = std::make_shared<State>();
  state->model = open_model_files(path);
  state->layers = find_layers(state->model, declared_conventions(state->model));
  return Checkpoint(std::move(state));
}

std::vector<std::string> Checkpoint::tensor_names() const { return keys_of(state_->model.tensors); }

bool Checkpoint::has_tensor(std::string_view name) const {
  return state_->model.tensors.contains(name);
}

const TensorInfo& Checkpoint::tensor_info(std::string_view name) const {
  return stored_tensor(state_->model, name).info;
}

TensorView Checkpoint::tensor(std::string_view name) const {
  return tensor_view(state_->model, name);
}

TensorView Checkpoint::tensor_bytes(std::string_view name) const {
  const auto& [info, bytes] = stored_tensor(state_->model, name);
  return TensorView::contiguous(bytes.data(), DType::U8, {info.size_bytes}, Device::host(),
                                state_->model.mappings[info.file].lease(bytes));
}

std::vector<std::string> Checkpoint::matrix_names() const { return keys_of(state_->layers); }

MatrixView Checkpoint::matrix(std::string_view layer) const {
  const Convention& convention = state_->convention(layer);
  MatrixView matrix = layer_matrix(state_->model, layer, convention);
  if (matrix.global_scale.is_set()) {
    double scale = 0;
    decode(DType::F32, matrix.global_scale.data, {&scale, 1});
    const bool divides = convention.global_scale_rule == GlobalScaleRule::Divide;
    if (!std::isfinite(scale) || (divides && scale == 0)) {
      const std::string name = join_name(layer, convention.global_scale.suffix);
      fail_file(files()[tensor_info(name).file], "tensor '", excerpt(name), "': expected a finite",
                divides ? " nonzero" : "", " scale, got ", scale);
    }
  }
  return matrix;
}

std::vector<std::string> Checkpoint::matrix_tensor_names(std::string_view layer) const {
  const Convention& convention = state_->convention(layer);
  std::vector<std::string> names = part_names(layer, convention);
  if (convention.scheme.empty()) return names;
  for (const std::string_view suffix : kCompanionSuffixes) {
    std::string name = join_name(layer, suffix);
    if (has_tensor(name)) names.push_back(std::move(name));
  }
  return names;
}

std::string_view Checkpoint::scheme() const {
  for (const auto& [layer, convention] : state_->layers) {
    if (!convention->scheme.empty()) return convention->scheme;
  }
  return "none";
}

const std::string& Checkpoint::config_text() const { return state_->model.config_text; }

const std::filesystem::path& Checkpoint::folder() const { return state_->model.folder; }

const std::vector<std::filesystem::path>& Checkpoint::files() const { return state_->model.paths; }

}  // namespace sluice
