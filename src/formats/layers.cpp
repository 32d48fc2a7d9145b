#include "formats/layers.hpp"

#include <bit>
#include <set>

#include "formats/host_matrix.hpp"

namespace sluice {
namespace {

using Candidates = std::vector<const Convention*>;

bool has_part(const ModelFiles& model, std::string_view layer, const Part& part) {
  if (part.suffix.empty()) return false;
  const auto found = model.tensors.find(join_name(layer, part.suffix));
  if (found == model.tensors.end()) return false;
  const std::optional<DType> dtype = dtype_of(found->second.info);
  const bool is_half = dtype == DType::BF16 || dtype == DType::F16;
  return dtype == part.dtype || (is_half && part.dtype == DType::F32) ||
         (dtype == DType::E8M0 && part.dtype != DType::E4M3);
}

/// Of the conventions whose codes could be this tensor, those that find the most of their parts.
Candidates match_conventions(const ModelFiles& model, const std::string& name,
                             const TensorInfo& info, std::span<const Convention> declared) {
  const auto [layer, suffix] = split_name(name);
  if (layer.empty() || info.shape.size() != 2) return {};
  const auto holds_codes = [&, suffix = suffix](const Convention& convention) {
    return convention.codes.suffix == suffix && convention.codes.dtype == dtype_of(info);
  };
  const auto* plain = std::ranges::find_if(kPlainConventions, holds_codes);
  if (plain != kPlainConventions.end()) return {plain};

  Candidates best;
  // With nothing declared, codes with no scale beside them are just a tensor.
  int64_t best_fit = declared.empty() ? 2 : 1;
  for (const Convention& convention : declared.empty() ? kQuantizedConventions : declared) {
    if (!holds_codes(convention)) continue;
    const int64_t fit = std::ranges::count_if(
        convention.parts(), [&, layer = layer](auto part) { return has_part(model, layer, part); });
    if (fit > best_fit) best.clear();
    if (fit >= best_fit) best.push_back(&convention);
    best_fit = std::max(best_fit, fit);
  }
  return best;
}

/// Why the layer does not follow the convention; empty if it does.
std::string objection(const ModelFiles& model, std::string_view layer,
                      const Convention& convention) {
  for (const std::string& name : part_names(model, layer, convention)) {
    if (!model.tensors.contains(name)) {
      return concat("tensor '", excerpt(name), "' is missing: ", convention.scheme, " ",
                    convention.format, " needs it");
    }
  }
  try {
    validate(layer_matrix(model, layer, convention));
    return {};
  } catch (const Error& error) {
    return concat("layer '", excerpt(layer), "' (", convention.format, "): ", error.what());
  }
}

const Convention& choose_convention(const ModelFiles& model, const std::filesystem::path& file,
                                    std::string_view layer, Candidates candidates) {
  std::string first_objection;
  std::erase_if(candidates, [&](const Convention* convention) {
    const std::string found = objection(model, layer, *convention);
    if (first_objection.empty()) first_objection = found;
    return !found.empty();
  });
  if (candidates.empty()) fail_file(file, first_objection);

  // Where several fit, they give the same values, but for INT4.
  const Convention& chosen = *candidates.front();
  for (const Convention* other : std::span(candidates).subspan(1)) {
    if (other->int4_layout != chosen.int4_layout) {
      fail_file(file, "layer '", excerpt(layer), "': only a config can tell whether it is ",
                chosen.config_name, " or ", other->config_name, "; open the model's folder");
    }
    const auto size = [&](const Convention& convention) {
      const MatrixView matrix = layer_matrix(model, layer, convention);
      return matrix.group_index.is_set() ? 0 : std::min(matrix.group_size, matrix.k());
    };
    if (other->group_size != chosen.group_size && size(*other) != size(chosen)) {
      fail_file(file, "layer '", excerpt(layer),
                "': its scales fit two of the config's group sizes, ", size(chosen), " and ",
                size(*other));
    }
  }
  return chosen;
}

void refuse_unclaimed_parts(const ModelFiles& model, const std::set<std::string>& claimed) {
  for (const auto& [name, tensor] : model.tensors) {
    const auto ends_name = [&name = name](std::string_view end) { return name.ends_with(end); };
    if (std::ranges::any_of(kQuantizedEndings, ends_name) && !claimed.contains(name)) {
      fail_file(model.paths[tensor.info.file], "tensor '", excerpt(name), "' (", tensor.info,
                ") is part of a quantised weight of an unknown scheme, or one with parts missing");
    }
  }
}

/// What the layer's weight_shape says; nothing if it has none.
std::optional<Dims> stated_shape(const ModelFiles& model, std::string_view layer) {
  const std::string name = join_name(layer, kShapeSuffix);
  if (!model.tensors.contains(name)) return {};
  const TensorView stated = tensor_view(model, name);
  require((stated.dtype == DType::I64 || stated.dtype == DType::I32) && stated.shape == Dims{2},
          kShapeSuffix, ": expected i64[2], got ", stated);
  return Dims{read_i32(stated, 0), read_i32(stated, bit_width(stated.dtype) / 32)};
}

int64_t group_size_of(const MatrixView& matrix, const Convention& convention, int64_t k) {
  if (convention.group_size > 0) return convention.group_size;
  const int64_t groups =
      matrix.scales.shape[matrix.int4_layout == Int4Layout::CompressedTensors ? 1 : 0];
  if (convention.group_size == Convention::kWholeRow || groups <= 1) return std::max<int64_t>(k, 1);
  // Any other quotient could as well come from larger groups and a short last one.
  require(k % groups == 0 && std::has_single_bit(static_cast<uint64_t>(k / groups)),
          "group_size: expected a config to give it, as it is unclear for ", groups,
          " groups in K = ", k);
  return k / groups;
}

bool stores_only_eights(const TensorView& zeros) {
  const std::string_view bytes(static_cast<const char*>(zeros.data), zeros.size_bytes());
  return bytes.find_first_not_of('\x88') == std::string_view::npos;
}

void complete_int4(MatrixView& matrix, const Convention& convention,
                   const std::optional<Dims>& shape) {
  matrix.group_size = group_size_of(matrix, convention, shape ? (*shape)[1] : matrix.k());
  require(!shape || *shape == Dims{matrix.n(), matrix.k()}, kShapeSuffix, ": expected ",
          Dims{matrix.n(), matrix.k()}, " for 4-bit codes ", matrix.codes, ", got ",
          shape.value_or(Dims{}));
  // Symmetric zeros are 8, which v1 stores as 7. Some writers store the 8 under v1's name.
  if (convention.symmetric && matrix.int4_layout == Int4Layout::GPTQ &&
      stores_only_eights(matrix.zeros)) {
    matrix.int4_layout = Int4Layout::GPTQv2;
  }
}

}  // namespace

LayerTable find_layers(const ModelFiles& model, std::span<const Convention> declared) {
  LayerTable layers;
  std::set<std::string> claimed;
  for (const auto& [name, tensor] : model.tensors) {
    Candidates candidates = match_conventions(model, name, tensor.info, declared);
    if (candidates.empty()) continue;
    const std::filesystem::path& file = model.paths[tensor.info.file];
    const std::string_view layer = split_name(name).first;
    if (layers.contains(layer)) {
      fail_file(file, "layer '", excerpt(layer), "' has two weights, one of them '", excerpt(name),
                "'");
    }
    const Convention& convention = choose_convention(model, file, layer, std::move(candidates));
    layers.emplace(layer, &convention);
    for (std::string& part : part_names(model, layer, convention)) claimed.insert(std::move(part));
  }
  refuse_unclaimed_parts(model, claimed);
  return layers;
}

std::vector<std::string> part_names(const ModelFiles& model, std::string_view layer,
                                    const Convention& convention) {
  std::vector<std::string> names;
  for (const Part& part : convention.parts()) {
    if (part.suffix.empty()) continue;
    std::string name = join_name(layer, part.suffix);
    if (!part.optional || model.tensors.contains(name)) names.push_back(std::move(name));
  }
  return names;
}

MatrixView layer_matrix(const ModelFiles& model, std::string_view layer,
                        const Convention& convention) {
  const auto view = [&](const Part& part) {
    if (part.suffix.empty()) return TensorView{};
    const std::string name = join_name(layer, part.suffix);
    return model.tensors.contains(name) ? tensor_view(model, name) : TensorView{};
  };
  MatrixView matrix{.format = convention.format,
                    .codes = view(convention.codes),
                    .scales = view(convention.scales),
                    .global_scale = view(convention.global_scale),
                    .global_scale_rule = convention.global_scale_rule,
                    .zeros = view(convention.zeros),
                    .group_index = view(convention.group_index),
                    .int4_layout = convention.int4_layout};
  if (has_groups(matrix.format)) {
    complete_int4(matrix, convention, stated_shape(model, layer));
  }
  // ModelOpt leaves an axis of one within each side of a block.
  const Dims scales = matrix.scales.shape;
  if (scaling(matrix.format) == Scaling::Block && scales == Dims{scales[0], 1, scales[2], 1}) {
    matrix.scales = matrix.scales.reshape({scales[0], scales[2]});
  }
  return matrix;
}

}  // namespace sluice
