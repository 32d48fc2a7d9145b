#include "formats/banks.hpp"

#include "formats/matrix_copy.hpp"
#include "formats/model_traits.hpp"

namespace sluice {
namespace {

constexpr std::string_view kExperts = "experts.";
constexpr int64_t kBlockBytes = 16;

const TensorInfo* find_info(const ModelFiles& model, const std::string& name) {
  const auto found = model.tensors.find(name);
  return found == model.tensors.end() ? nullptr : &found->second.info;
}

/// NAME_blocks and NAME_scales, or in the original release NAME.blocks and NAME.scales.
void add_blocks(const ModelFiles& model, const std::string& name, const TensorInfo& blocks,
                BankTable& banks) {
  if ((!name.ends_with(kBlocksSuffix) && !name.ends_with(".blocks")) ||
      dtype_of(blocks) != DType::U8)
    return;
  const std::string bank = name.substr(0, name.size() - kBlocksSuffix.size());
  const std::string scales_name = concat(bank, name[bank.size()], "scales");
  const auto refuse = [&](const auto&... cause) {
    fail_file(model.paths[blocks.file], "tensor '", excerpt(name), "' (", blocks, "): expected ",
              cause...);
  };
  const std::vector<int64_t>& shape = blocks.shape;
  if (shape.size() != 4 || shape[3] != kBlockBytes || blocks.size_bytes == 0) {
    refuse("MXFP4 blocks [experts, N, K/32, 16], with no empty axis");
  }
  const TensorInfo* scales = find_info(model, scales_name);
  if (scales == nullptr || (dtype_of(*scales) != DType::U8 && dtype_of(*scales) != DType::E8M0) ||
      scales->shape != std::vector(shape.begin(), shape.end() - 1)) {
    refuse("U8 scales ", Dims{shape[0], shape[1], shape[2]}, " in '", excerpt(scales_name),
           "', got ", scales == nullptr ? "none" : concat(*scales));
  }
  banks[bank] = {{WeightFormat::MXFP4, shape[0], shape[1], 32 * shape[2], {name, scales_name}}};
}

void add_plain_stack(const std::string& name, const TensorInfo& stack, bool is_transposed,
                     BankTable& banks) {
  const auto* convention = std::ranges::find(
      kPlainConventions, dtype_of(stack), [](const Convention& each) { return each.codes.dtype; });
  if (convention == kPlainConventions.end() || stack.shape.size() != 3 || stack.size_bytes == 0) {
    return;
  }
  const int64_t n = stack.shape[is_transposed ? 2 : 1];
  const int64_t k = stack.shape[is_transposed ? 1 : 2];
  banks[name] = {{convention->format, stack.shape[0], n, k, {name}}, is_transposed};
}

void add_stacked_pair(const ModelFiles& model, const std::string& name, const TensorInfo& gate_up,
                      BankTable& banks) {
  if (!name.ends_with("experts.gate_up_proj")) return;
  const std::string down_name = join_name(split_name(name).first, "down_proj");
  const TensorInfo* down = find_info(model, down_name);
  if (down == nullptr || down->dtype != gate_up.dtype) return;
  if (const std::optional<bool> is_transposed = is_transposed_pair(gate_up.shape, down->shape)) {
    add_plain_stack(name, gate_up, *is_transposed, banks);
    add_plain_stack(down_name, *down, *is_transposed, banks);
  }
}

/// With no gate, both orders of axes fit the shapes. Only the model's type tells that it is [E, N,
/// K].
void add_ungated_pair(const ModelFiles& model, const std::string& name, const TensorInfo& up,
                      BankTable& banks) {
  if (!name.ends_with("experts.up_proj") || up.shape.size() != 3) return;
  const std::string down_name = join_name(split_name(name).first, "down_proj");
  const TensorInfo* down = find_info(model, down_name);
  if (down == nullptr || down->shape != std::vector{up.shape[0], up.shape[2], up.shape[1]}) return;
  const ModelTraits traits = model_traits(parse_config(model.folder, model.config_text));
  if (traits.expert_loading != ExpertLoading::Merged) return;
  add_plain_stack(name, up, false, banks);
  add_plain_stack(down_name, *down, false, banks);
}

/// A projection that stayed plain when the other was quantised. It is [E, K, N] beside gpt-oss's
/// blocks, and [E, N, K] beside a layer for each expert.
void add_lone_stack(const std::string& name, const TensorInfo& stack, BankTable& banks) {
  const auto [parent, leaf] = split_name(name);
  const bool is_down = leaf == "down_proj";
  if (!parent.ends_with("experts") || banks.contains(name) ||
      (!is_down && leaf != "gate_up_proj" && leaf != "up_proj")) {
    return;
  }
  using Leaves = std::vector<std::string_view>;
  for (const std::string_view other_leaf :
       is_down ? Leaves{"gate_up_proj", "up_proj", "w3"} : Leaves{"down_proj", "w2"}) {
    const auto other = banks.find(join_name(parent, other_leaf));
    if (other == banks.end()) continue;
    const std::vector<std::string>& tensors = other->second.info.stacked_tensors;
    add_plain_stack(name, stack, !tensors.empty() && tensors[0].ends_with(kBlocksSuffix), banks);
    return;
  }
}

/// With a gap, or experts that differ, they stay separate matrices.
void add_separate(const ModelFiles& model, const LayerTable& layers, BankTable& banks) {
  std::map<std::string, int64_t> counts;
  for (const auto& [layer, convention] : layers) {
    if (const std::string bank = bank_of(layer); !bank.empty()) ++counts[bank];
  }
  for (const auto& [bank, count] : counts) {
    BankInfo info;
    for (; info.experts < count; ++info.experts) {
      const auto layer = layers.find(expert_layer(bank, info.experts));
      if (layer == layers.end()) break;
      const MatrixView matrix = layer_matrix(model, layer->first, *layer->second);
      if (info.experts == 0) info = {matrix.format, 0, matrix.n(), matrix.k()};
      if (matrix.format != info.format || matrix.n() != info.n || matrix.k() != info.k) break;
    }
    if (info.experts == count) banks.try_emplace(bank, Bank{info});
  }
}

}  // namespace

BankTable find_banks(const ModelFiles& model, const LayerTable& layers) {
  BankTable banks;
  for (const auto& [name, tensor] : model.tensors) {
    add_blocks(model, name, tensor.info, banks);
    add_stacked_pair(model, name, tensor.info, banks);
    add_ungated_pair(model, name, tensor.info, banks);
  }
  add_separate(model, layers, banks);
  for (const auto& [name, tensor] : model.tensors) add_lone_stack(name, tensor.info, banks);
  return banks;
}

std::optional<bool> is_transposed_pair(const std::vector<int64_t>& gate_up,
                                       const std::vector<int64_t>& down) {
  if (gate_up.size() != 3 || down.size() != 3 || down[0] != gate_up[0]) return {};
  for (const size_t n : {1, 2}) {
    const size_t k = 3 - n;
    if (down[n] == gate_up[k] && gate_up[n] % 2 == 0 && down[k] == gate_up[n] / 2) return n == 2;
  }
  return {};
}

std::string bank_of(const std::string& layer) {
  const size_t found = layer.rfind(kExperts);
  if (found == std::string::npos) return {};
  const size_t index = found + kExperts.size();
  const size_t dot = layer.find_first_not_of("0123456789", index);
  if (dot == index || dot == std::string::npos || layer[dot] != '.') return {};
  return layer.substr(0, index) + layer.substr(dot + 1);
}

std::string expert_layer(std::string_view bank, int64_t index) {
  return std::string(bank).insert(bank.rfind(kExperts) + kExperts.size(),
                                  std::to_string(index) + ".");
}

MatrixView stacked_expert(const ModelFiles& model, const Bank& bank, int64_t index) {
  const BankInfo& info = bank.info;
  const auto slab = [&](size_t tensor, int64_t rows) {
    const TensorView one =
        tensor_view(model, info.stacked_tensors[tensor]).slice(0, index, index + 1);
    return one.reshape({rows, one.size() / rows});
  };
  if (bank.is_transposed) return {info.format, transpose(slab(0, info.k))};
  return {info.format, slab(0, info.n), is_plain(info.format) ? TensorView{} : slab(1, info.n)};
}

}  // namespace sluice
