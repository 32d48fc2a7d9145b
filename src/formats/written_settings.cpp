#include <set>

#include "formats/config_schemes.hpp"
#include "formats/layers.hpp"
#include "formats/matrix_parts.hpp"
#include "formats/quantization_plan.hpp"

namespace sluice {
namespace {

using NameSet = std::set<std::string>;

/// Encloses each of the `special` characters, to make a pattern that means the text.
std::string escape_pattern(std::string_view text, std::string_view special, std::string_view before,
                           std::string_view after = "") {
  std::string pattern;
  for (const char c : text) {
    if (special.find(c) == std::string_view::npos) {
      pattern += c;
    } else {
      pattern.append(before).append(1, c).append(after);
    }
  }
  return pattern;
}

constexpr std::string_view kRegexSpecials = R"(.\^$*+?()[]{}|)";

/// The last component of a name, the last two, and so on.
std::vector<std::string_view> name_endings(std::string_view name) {
  std::vector<std::string_view> endings;
  for (size_t end = name.size(); end > 0; --end) {
    if (name[end - 1] == '.') endings.push_back(name.substr(end));
  }
  endings.push_back(name);
  return endings;
}

NameSet kept_layer_names(const QuantizationPlan& plan) {
  // A head that is tied to the embedding has no tensor, but loaders still see a linear layer.
  NameSet names = {"lm_head"};
  for (const PlainLayer& layer : plan.layers) {
    if (!layer.is_quantized()) names.insert(layer.name);
  }
  return names;
}

/// Loaders move layers under other parents, where an exact name would miss them. So each is also
/// named by the shortest ending that no quantised layer has.
NameSet compressed_tensors_ignore(const QuantizationPlan& plan) {
  std::set<std::string_view> taken;
  for (const PlainLayer& layer : plan.layers) {
    if (!layer.is_quantized()) continue;
    for (const std::string_view ending : name_endings(layer.name)) taken.insert(ending);
  }
  NameSet entries;
  const auto add_ending = [&](std::string_view ending) {
    if (taken.contains(ending)) return false;
    entries.insert(concat(R"(re:(.*\.)?)", escape_pattern(ending, kRegexSpecials, "\\"), "$"));
    return true;
  };
  for (const std::string& name : kept_layer_names(plan)) {
    entries.insert(name.starts_with("re:")
                       ? concat("re:", escape_pattern(name, kRegexSpecials, "\\"), "$")
                       : name);
    if (const std::string_view tower = find_tower(name); !tower.empty()) {
      entries.insert(concat(R"(re:(.*\.)?)", tower, R"(\.)"));
      continue;
    }
    for (const std::string_view ending : name_endings(name)) {
      if (add_ending(ending)) break;
    }
    if (name.ends_with(".gate")) add_ending("router");  // As transformers calls Phi-MoE's.
  }
  return entries;
}

const char* strategy_of(WeightFormat format) {
  switch (scaling(format)) {
    case Scaling::None:
    case Scaling::Row: return "channel";
    case Scaling::Block: return "block";
    case Scaling::NV: return "tensor_group";
    case Scaling::Group:
    case Scaling::MX: return "group";
  }
  __builtin_unreachable();
}

Json compressed_tensors_settings(const QuantizationPlan& plan) {
  const Convention convention = written_convention(plan);
  Json weights = weight_settings(plan.format);
  weights["dynamic"] = false;
  weights["strategy"] = strategy_of(plan.format);
  if (is_microscaled(plan.format)) {
    weights["scale_dtype"] =
        convention.scales.dtype == DType::E4M3 ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  const Json group = {{"format", convention.config_name},
                      {"targets", Json::array({"Linear"})},
                      {"weights", weights},
                      {"input_activations", nullptr},
                      {"output_activations", nullptr}};
  return {{"format", convention.config_name},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", compressed_tensors_ignore(plan)}};
}

/// Some loaders take these as regular expressions and others as names, so dots stay as they are.
NameSet modules_to_not_convert(const QuantizationPlan& plan) {
  NameSet names = kept_layer_names(plan);
  // To a loader, all the experts of a block are one module.
  std::map<std::string_view, bool> has_quantized;
  for (const PlainLayer& layer : plan.layers) {
    if (!layer.bank.empty()) has_quantized[split_name(layer.bank).first] |= layer.is_quantized();
  }
  for (const auto& [experts, is_quantized] : has_quantized) {
    if (!is_quantized) names.emplace(experts);
  }
  NameSet entries;
  for (const std::string& name : names) {
    entries.insert(escape_pattern(name, kRegexSpecials.substr(1), "\\"));
  }
  return entries;
}

Json fine_grained_fp8_settings(const QuantizationPlan& plan) {
  Json settings = {{"activation_scheme", "dynamic"},
                   {"modules_to_not_convert", modules_to_not_convert(plan)}};
  if (is_microscaled(plan.format)) {
    settings["weight_block_size"] = {1, scale_block(plan.format)};
    settings["scale_fmt"] = "ue8m0";
  } else {
    settings["weight_block_size"] = {kFp8Block, kFp8Block};
    settings["fmt"] = "e4m3";
  }
  return settings;
}

/// Whether transformers will meet packed codes where it expects a weight of twice their width. It
/// passes over experts that it has no place for, and layers for multi-token prediction.
bool has_misshapen_weight(const QuantizationPlan& plan) {
  return code_dtype(plan.format) == DType::E2M1 &&
         std::ranges::any_of(plan.layers, [](const PlainLayer& layer) {
           return layer.is_quantized() && layer.bank.empty() &&
                  layer.name.find(".0.") != std::string::npos &&
                  layer.name.find("mtp") == std::string::npos;
         });
}

Json modelopt_settings(const QuantizationPlan& plan) {
  NameSet ignore;
  for (const std::string& name : kept_layer_names(plan)) {
    ignore.insert(escape_pattern(name, "*?[", "[", "]"));
  }
  Json settings = {{"quant_algo", written_convention(plan).config_name}, {"ignore", ignore}};
  // The usual names promise calibrated scales for the activations.
  if (plan.format == WeightFormat::NVFP4) settings["quant_algo"] = "W4A16_NVFP4";
  if (plan.format == WeightFormat::FP8) settings["quant_algo"] = "FP8_PER_CHANNEL_PER_TOKEN";
  if (is_microscaled(plan.format)) settings["group_size"] = scale_block(plan.format);
  // transformers skips a method that it does not know, and loads the codes as they are. But it
  // raises on settings with no method, as ModelOpt's earlier releases wrote them.
  if (has_misshapen_weight(plan)) settings["quant_method"] = kModelOpt;
  return settings;
}

}  // namespace

Convention written_convention(const QuantizationPlan& plan) {
  if (plan.scheme == WrittenScheme::FineGrainedFp8) {
    return e4m3_convention(written_method(plan), "", plan.format,
                           is_microscaled(plan.format) ? kInverseByteScales : kInverseScales);
  }
  for (const Convention& convention : kQuantizedConventions) {
    if (convention.scheme == written_method(plan) && convention.format == plan.format)
      return convention;
  }
  fail(ErrorCode::Unsupported, "format: ", written_method(plan), " has no convention for ",
       plan.format);
}

std::string_view written_method(const QuantizationPlan& plan) {
  switch (plan.scheme) {
    case WrittenScheme::FineGrainedFp8: return is_microscaled(plan.format) ? kMxfp8 : kFp8;
    case WrittenScheme::GptOssBlocks: return kMxfp4;
    case WrittenScheme::ModelOpt: return kModelOpt;
    case WrittenScheme::CompressedTensors: break;
  }
  return kCompressedTensors;
}

Json written_settings(const QuantizationPlan& plan) {
  Json settings;
  switch (plan.scheme) {
    case WrittenScheme::ModelOpt: return modelopt_settings(plan);
    case WrittenScheme::CompressedTensors: settings = compressed_tensors_settings(plan); break;
    case WrittenScheme::FineGrainedFp8: settings = fine_grained_fp8_settings(plan); break;
    case WrittenScheme::GptOssBlocks:
      settings["modules_to_not_convert"] = modules_to_not_convert(plan);
      break;
  }
  settings["quant_method"] = written_method(plan);
  // transformers then goes by each layer's own tensors. Otherwise it goes by the names and classes
  // of its modules, which a checkpoint does not tell, and leaves at random what it guessed wrongly.
  settings["dequantize"] = true;
  return settings;
}

}  // namespace sluice
