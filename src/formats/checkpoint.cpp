#include "sluice/formats/checkpoint.hpp"

#include <cmath>

#include "formats/banks.hpp"
#include "formats/config_schemes.hpp"
#include "formats/host_matrix.hpp"

namespace sluice {
namespace {

template <class Table>
std::vector<std::string> keys_of(const Table& table) {
  std::vector<std::string> keys;
  keys.reserve(table.size());
  for (const auto& entry : table) keys.push_back(entry.first);
  return keys;
}

/// GPTQ stores an index with or without act-order.
bool has_groups_in_order(const MatrixView& matrix) {
  for (int64_t k = 0; k < matrix.group_index.shape[0]; ++k) {
    if (read_i32(matrix.group_index, k) != k / matrix.group_size) return false;
  }
  return true;
}

}  // namespace

struct Checkpoint::State {
  ModelFiles model;
  std::vector<Convention> declared;
  LayerTable layers;
  BankTable banks;

  [[nodiscard]] const Bank& bank(std::string_view name) const {
    const auto found = banks.find(name);
    require(found != banks.end(), model.folder.native(), ": no bank of experts is named '", name,
            "'");
    return found->second;
  }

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
  state->declared = declared_conventions(state->model);
  state->layers = find_layers(state->model, state->declared);
  state->banks = find_banks(state->model, state->layers);
  refuse_stray_tensors(state->model, state->layers, state->banks);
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
    const float scale = stored_global_scale(matrix);
    const bool divides = convention.global_scale_rule == GlobalScaleRule::Divide;
    if (!std::isfinite(scale) || (divides && scale == 0)) {
      const std::string name = join_name(layer, convention.global_scale.suffix);
      fail_file(files()[tensor_info(name).file], "tensor '", excerpt(name), "': expected a finite",
                divides ? " nonzero" : "", " scale, got ", scale);
    }
  }
  if (matrix.group_index.is_set() && has_groups_in_order(matrix)) matrix.group_index = {};
  return matrix;
}

std::optional<ActivationScale> Checkpoint::activation_scale(std::string_view layer) const {
  if (state_->convention(layer).scheme.empty()) return {};
  if (const std::string zero = join_name(layer, kActivationZeroSuffix); has_tensor(zero)) {
    const auto& [info, bytes] = stored_tensor(state_->model, zero);
    if (bytes.find_first_not_of('\0') != std::string_view::npos) {
      fail_file(files()[info.file], "tensor '", excerpt(zero),
                "': expected zeros, as a scale alone cannot describe asymmetric activations");
    }
  }
  for (const std::string_view suffix : kActivationScaleSuffixes) {
    const std::string name = join_name(layer, suffix);
    if (!has_tensor(name)) continue;
    const TensorInfo& info = tensor_info(name);
    const DType dtype = dtype_of(info).value_or(DType::U8);
    const bool is_one = is_plain_dtype(dtype) && info.size_bytes == byte_size(dtype, 1);
    const float value = is_one ? read_float(dtype, tensor_bytes(name).data) : 0;
    if (!std::isfinite(value) || value <= 0) {
      fail_file(files()[info.file], "tensor '", excerpt(name),
                "': expected one finite positive scale, got ",
                is_one ? concat(value) : concat(info));
    }
    const bool divides = suffix == kActivationScaleSuffixes.back();
    return ActivationScale{value, divides ? GlobalScaleRule::Divide : GlobalScaleRule::Multiply};
  }
  return {};
}

std::vector<std::string> Checkpoint::matrix_tensor_names(std::string_view layer) const {
  const Convention& convention = state_->convention(layer);
  std::vector<std::string> names = part_names(state_->model, layer, convention);
  if (convention.scheme.empty()) return names;
  const auto add = [&](std::string_view suffix) {
    std::string name = join_name(layer, suffix);
    if (has_tensor(name)) names.push_back(std::move(name));
  };
  std::ranges::for_each(kActivationScaleSuffixes, add);
  add(kShapeSuffix);
  return names;
}

std::vector<std::string> Checkpoint::bank_names() const { return keys_of(state_->banks); }

const BankInfo& Checkpoint::bank_info(std::string_view bank) const {
  return state_->bank(bank).info;
}

MatrixView Checkpoint::expert(std::string_view bank, int64_t index) const {
  const Bank& found = state_->bank(bank);
  require(index >= 0 && index < found.info.experts, "index: expected one of the ",
          found.info.experts, " experts of '", bank, "', got ", index);
  return found.info.stacked_tensors.empty() ? matrix(expert_layer(bank, index))
                                            : stacked_expert(state_->model, found, index);
}

std::vector<MatrixView> Checkpoint::bank(std::string_view name) const {
  std::vector<MatrixView> experts(bank_info(name).experts);
  for (int64_t index = 0; index < std::ssize(experts); ++index)
    experts[index] = expert(name, index);
  return experts;
}

std::string_view Checkpoint::scheme() const {
  for (const auto& [layer, convention] : state_->layers) {
    if (!convention->scheme.empty()) return convention->scheme;
  }
  for (const auto& [name, bank] : state_->banks) {
    if (!is_plain(bank.info.format)) return kMxfp4;
  }
  return "none";
}

const std::string& Checkpoint::config_text() const { return state_->model.config_text; }

const std::filesystem::path& Checkpoint::folder() const { return state_->model.folder; }

const std::vector<std::filesystem::path>& Checkpoint::files() const { return state_->model.paths; }

}  // namespace sluice
