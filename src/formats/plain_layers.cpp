#include "formats/plain_layers.hpp"

#include <fnmatch.h>

#include <set>

#include "formats/banks.hpp"
#include "formats/layers.hpp"
#include "formats/matrix_copy.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

std::vector<PlainLayer> list_plain_layers(const Conversion& conversion,
                                          const std::vector<ExpertStack>& stacks) {
  const Checkpoint& source = conversion.source();
  std::vector<PlainLayer> layers;
  for (const std::string& name : source.matrix_names()) {
    const std::string tensor = join_name(name, "weight");
    const std::vector<int64_t>& shape = source.tensor_info(tensor).shape;
    const size_t n_axis = conversion.is_transposed(name) ? 1 : 0;
    layers.push_back({name, tensor, shape[n_axis], shape[1 - n_axis], bank_of(name)});
  }
  for (const ExpertStack& stack : stacks) {
    if (stack.is_bias) continue;
    const auto shared = std::make_shared<const ExpertStack>(stack);
    for (int64_t expert = 0; expert < stack.experts; ++expert) {
      for (size_t i = 0; i < stack.banks.size(); ++i) {
        layers.push_back({expert_layer(stack.banks[i], expert), stack.tensor, stack.n, stack.k,
                          stack.banks[i], shared, expert, i});
      }
    }
  }
  return layers;
}

/// An expert goes by its own name, its bank's and its stack's.
bool matches_layer(const std::string& pattern, const PlainLayer& layer) {
  const auto matches = [&](const std::string& name) {
    return !name.empty() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return matches(layer.name) || matches(layer.bank) || matches(layer.source_name());
}

std::string own_reason_to_keep(const PlainLayer& layer, const QuantizeCheckpointOptions& options) {
  if (const std::string_view role = protected_role(layer.name); !role.empty()) return concat(role);
  for (const std::string& pattern : options.ignore) {
    if (matches_layer(pattern, layer)) return "ignored";
  }
  if (layer.n == 0 || layer.k == 0) return "empty";
  const int block = is_microscaled(options.format) ? scale_block(options.format) : 1;
  return layer.k % block == 0 ? "" : concat("K is no multiple of ", block);
}

/// Beside a quantised weight, a reader could not tell such a tensor from a scale of unknown kind.
bool has_further_tensors(const PlainLayer& layer, const std::vector<std::string>& sorted_tensors) {
  const std::string prefix = layer.name + ".";
  for (auto next = std::ranges::lower_bound(sorted_tensors, prefix);
       next != sorted_tensors.end() && next->starts_with(prefix); ++next) {
    if (*next != layer.tensor && *next != prefix + "bias") return true;
  }
  return false;
}

/// Loaders make one tensor of a projection's experts, and of gate and up, so they share a format.
void keep_whole_banks(std::vector<PlainLayer>& layers) {
  std::set<std::string> kept;
  for (const PlainLayer& layer : layers) {
    if (!layer.bank.empty() && !layer.is_quantized()) kept.insert(fusion_group(layer.bank));
  }
  for (PlainLayer& layer : layers) {
    if (layer.is_quantized() && !layer.bank.empty() && kept.contains(fusion_group(layer.bank))) {
      layer.reason_to_keep = "joined with a kept expert";
    }
  }
}

}  // namespace

std::string PlainLayer::source_name() const {
  return tensor.ends_with(".weight") ? std::string(split_name(tensor).first) : tensor;
}

std::vector<PlainLayer> choose_layers(const Conversion& conversion,
                                      const std::vector<ExpertStack>& stacks,
                                      const QuantizeCheckpointOptions& options) {
  std::vector<PlainLayer> layers = list_plain_layers(conversion, stacks);
  for (const std::string& pattern : options.ignore) {
    require(std::ranges::any_of(layers,
                                [&](const auto& layer) { return matches_layer(pattern, layer); }),
            "ignore: no layer matches '", pattern, "'; try a pattern such as '*.down_proj'");
  }
  const std::vector<std::string> tensors = conversion.source().tensor_names();
  for (PlainLayer& layer : layers) {
    layer.reason_to_keep = own_reason_to_keep(layer, options);
    if (layer.is_quantized() && has_further_tensors(layer, tensors)) {
      layer.reason_to_keep = "holds more than a weight and a bias";
    }
  }
  keep_whole_banks(layers);
  return layers;
}

void for_each_plain_band(const Conversion& conversion, const PlainLayer& layer,
                         const BandVisitor& visit) {
  if (layer.stack) {
    visit(plain_matrix(layer.stack->read(conversion.source(), layer.expert, layer.bank_in_stack)));
    return;
  }
  conversion.for_each_band(layer.name, [&](const MatrixView& band) {
    visit(conversion.is_transposed(layer.name) ? plain_matrix(transpose(band.codes)) : band);
  });
}

}  // namespace sluice
