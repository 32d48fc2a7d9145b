#include "formats/banks.hpp"

#include "formats/conversion.hpp"
#include "formats/host_matrix.hpp"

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

/// Models differ in whether they stack [N, K] or [K, N], but only one fits both projections.
void add_stacked_pair(const ModelFiles& model, const std::string& name, const TensorInfo& gate_up,
                      BankTable& banks) {
  if (!name.ends_with("experts.gate_up_proj")) return;
  const std::string down_name = join_name(split_name(name).first, "down_proj");
  const TensorInfo* down = find_info(model, down_name);
  const auto* convention =
      std::ranges::find(kPlainConventions, dtype_of(gate_up),
                        [](const Convention& each) { return each.codes.dtype; });
  if (down == nullptr || down->dtype != gate_up.dtype || convention == kPlainConventions.end() ||
      gate_up.shape.size() != 3 || down->shape.size() != 3 || gate_up.size_bytes == 0) {
    return;
  }
  for (const bool transposed : {false, true}) {
    const size_t n_axis = transposed ? 2 : 1;
    const size_t k_axis = 3 - n_axis;
    if (down->shape[0] != gate_up.shape[0] || down->shape[n_axis] != gate_up.shape[k_axis] ||
        gate_up.shape[n_axis] % 2 != 0 || down->shape[k_axis] != gate_up.shape[n_axis] / 2) {
      continue;
    }
    for (const auto& [bank, shape] : {std::pair{name, gate_up.shape}, {down_name, down->shape}}) {
      banks[bank] = {{convention->format, shape[0], shape[n_axis], shape[k_axis], {bank}},
                     transposed};
    }
  }
}

/// With a gap, or experts that differ, they stay separate matrices.
void add_separate(const ModelFiles& model, const LayerTable& layers, BankTable& banks) {
  std::map<std::string, int64_t> counts;
  for (const auto& [layer, convention] : layers) {
    const size_t found = layer.rfind(kExperts);
    if (found == std::string::npos) continue;
    const size_t index = found + kExperts.size();
    const size_t dot = layer.find_first_not_of("0123456789", index);
    if (dot != index && dot != std::string::npos && layer[dot] == '.') {
      ++counts[layer.substr(0, index) + layer.substr(dot + 1)];
    }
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
  }
  add_separate(model, layers, banks);
  return banks;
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
