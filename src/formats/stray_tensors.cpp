#include "formats/banks.hpp"
#include "formats/host_matrix.hpp"

namespace sluice {
namespace {

constexpr auto kCompanionSuffixes = std::to_array<std::string_view>(
    {"bias", kShapeSuffix,
     // A router's, for choosing.
     "e_score_correction_bias", "expert_bias",
     // For rounding the activations and the KV cache.
     kActivationZeroSuffix, "input_scale_ub", "output_scale", "output_zero_point", "q_scale",
     "k_scale", "v_scale", "kv_scale", "k_bias", "v_bias",
     // What ModelOpt derived the scales from.
     "input_quantizer._amax", "weight_quantizer._amax", "output_quantizer._amax"});

/// Whether a tensor "LAYER.suffix" that is no part of a quantised layer's weight is known to leave
/// the meaning of that weight alone, as a bias does.
bool may_accompany_weight(std::string_view suffix) {
  return std::ranges::count(kCompanionSuffixes, suffix) > 0 ||
         std::ranges::count(kActivationScaleSuffixes, suffix) > 0;
}

/// Of the tensors whose names go on from `prefix`, only `parts` and harmless ones may exist.
void refuse_strays_under(const ModelFiles& model, const std::string& prefix,
                         const std::vector<std::string>& parts) {
  for (auto next = model.tensors.lower_bound(prefix);
       next != model.tensors.end() && next->first.starts_with(prefix); ++next) {
    const auto& [name, tensor] = *next;
    if (std::ranges::count(parts, name) > 0 ||
        may_accompany_weight(std::string_view(name).substr(prefix.size()))) {
      continue;
    }
    fail_file(model.paths[tensor.info.file], "tensor '", excerpt(name), "' (", tensor.info,
              ") may change what the quantised '", excerpt(parts.front()),
              "' means: expected only its scales, zeros and bias beside it");
  }
}

bool holds_only_ones(const StoredTensor& tensor) {
  const DType dtype = dtype_of(tensor.info).value_or(DType::U8);
  if (!is_plain_dtype(dtype)) return false;
  for (size_t offset = 0; offset < tensor.bytes.size(); offset += byte_size(dtype, 1)) {
    if (read_float(dtype, tensor.bytes.data() + offset) != 1) return false;
  }
  return true;
}

/// Where no layer before it can absorb a layer's channel scales, AWQ divides the activation
/// function's output by them, as in "mlp.act.scales".
void refuse_activation_divisors(const ModelFiles& model, const LayerTable& layers,
                                const BankTable& banks) {
  for (const auto& [name, tensor] : model.tensors) {
    const auto [owner, suffix] = split_name(name);
    if (suffix != "scales" || layers.contains(owner) || banks.contains(owner) ||
        holds_only_ones(tensor)) {
      continue;
    }
    fail_file(model.paths[tensor.info.file], "tensor '", excerpt(name), "' (", tensor.info,
              ") divides the inputs of a quantised layer, which Sluice does not do: expected no "
              "such tensor, or one of ones");
  }
}

/// Whether version 1 of `sluice quantize` wrote it, which no other producer's settings look like.
/// It copied whatever the plain model had beside a weight.
bool is_own_first_format(const ModelFiles& model) {
  const Json config = parse_config(model.folder, model.config_text);
  const Json& settings = member(config, "quantization_config");
  constexpr std::array kKeys{"quant_method", "format", "quantization_status", "config_groups",
                             "ignore"};
  return settings.size() == kKeys.size() &&
         std::ranges::all_of(kKeys, [&](const char* key) { return settings.contains(key); });
}

}  // namespace

void refuse_stray_tensors(const ModelFiles& model, const LayerTable& layers,
                          const BankTable& banks) {
  if (is_own_first_format(model)) return;
  bool has_quantized_layers = false;
  for (const auto& [layer, convention] : layers) {
    if (convention->scheme.empty()) continue;
    has_quantized_layers = true;
    refuse_strays_under(model, layer + ".", part_names(model, layer, *convention));
  }
  for (const auto& [name, bank] : banks) {
    if (is_plain(bank.info.format) || bank.info.stacked_tensors.empty()) continue;
    for (const char* separator : {"_", "."}) {
      refuse_strays_under(model, name + separator, bank.info.stacked_tensors);
    }
  }
  if (has_quantized_layers) refuse_activation_divisors(model, layers, banks);
}

}  // namespace sluice
