#include "formats/layers.hpp"

#include <set>

namespace sluice {
namespace {

const StoredTensor* find_part(const ModelFiles& model, std::string_view layer, const Part& part) {
  if (part.suffix.empty()) return nullptr;
  const auto found = model.tensors.find(join_name(layer, part.suffix));
  return found == model.tensors.end() ? nullptr : &found->second;
}

bool has_part(const ModelFiles& model, std::string_view layer, const Part& part) {
  const StoredTensor* tensor = find_part(model, layer, part);
  return tensor != nullptr && dtype_of(tensor->info) == part.dtype;
}

/// Of the conventions whose codes could be this tensor, the one that the layer fits best.
const Convention* match_convention(const ModelFiles& model, const std::string& name,
                                   const TensorInfo& info,
                                   std::span<const Convention* const> declared) {
  const auto [layer, suffix] = split_name(name);
  if (layer.empty() || info.shape.size() != 2) return nullptr;
  const auto holds_codes = [&, suffix = suffix](const Convention& convention) {
    return convention.codes.suffix == suffix && convention.codes.dtype == dtype_of(info);
  };
  const auto* plain = std::ranges::find_if(kPlainConventions, holds_codes);
  if (plain != kPlainConventions.end()) return plain;

  const Convention* best = nullptr;
  // With nothing declared, bytes with no scale beside them are just a tensor.
  int best_fit = declared.empty() ? 0 : -1;
  for (const Convention& convention : kQuantizedConventions) {
    if (!holds_codes(convention)) continue;
    if (!declared.empty() && std::ranges::count(declared, &convention) == 0) continue;
    const int fit =
        has_part(model, layer, convention.scales) + has_part(model, layer, convention.global_scale);
    if (fit > best_fit) {
      best = &convention;
      best_fit = fit;
    }
  }
  return best;
}

void check_layer(const ModelFiles& model, std::string_view layer, const Convention& convention) {
  const std::filesystem::path& file =
      model.paths[find_part(model, layer, convention.codes)->info.file];
  for (const std::string& name : part_names(layer, convention)) {
    if (!model.tensors.contains(name)) {
      fail_file(file, "tensor '", excerpt(name), "' is missing: ", convention.scheme, " ",
                convention.format, " needs it");
    }
  }
  try {
    validate(layer_matrix(model, layer, convention));
  } catch (const Error& error) {
    fail_file(file, "layer '", excerpt(layer), "' (", convention.format, "): ", error.what());
  }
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

}  // namespace

LayerTable find_layers(const ModelFiles& model, std::span<const Convention* const> declared) {
  LayerTable layers;
  std::set<std::string> claimed;
  for (const auto& [name, tensor] : model.tensors) {
    const Convention* convention = match_convention(model, name, tensor.info, declared);
    if (convention == nullptr) continue;
    const std::string_view layer = split_name(name).first;
    if (!layers.emplace(layer, convention).second) {
      fail_file(model.paths[tensor.info.file], "layer '", excerpt(layer),
                "' has two weights, one of them '", excerpt(name), "'");
    }
    check_layer(model, layer, *convention);
    for (std::string& part : part_names(layer, *convention)) claimed.insert(std::move(part));
  }
  refuse_unclaimed_parts(model, claimed);
  return layers;
}

MatrixView layer_matrix(const ModelFiles& model, std::string_view layer,
                        const Convention& convention) {
  const auto view = [&](const Part& part) {
    if (part.suffix.empty()) return TensorView{};
    return tensor_view(model, join_name(layer, part.suffix));
  };
  return {.format = convention.format,
          .codes = view(convention.codes),
          .scales = view(convention.scales),
          .global_scale = view(convention.global_scale),
          .global_scale_rule = convention.global_scale_rule};
}

std::vector<std::string> part_names(std::string_view layer, const Convention& convention) {
  std::vector<std::string> names;
  for (const Part& part : {convention.codes, convention.scales, convention.global_scale}) {
    if (!part.suffix.empty()) names.push_back(join_name(layer, part.suffix));
  }
  return names;
}

}  // namespace sluice
