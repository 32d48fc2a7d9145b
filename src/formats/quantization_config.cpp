#include "formats/quantization_config.hpp"

#include "formats/config_schemes.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

const Json* find_settings(const Json& config) {
  for (const Json* holder : {&config, &member(config, "text_config")}) {
    for (const char* key : kSettingsKeys) {
      if (!member(*holder, key).empty()) return &member(*holder, key);
    }
  }
  return nullptr;
}

const char* strategy_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::NVFP4: return "tensor_group";
    case WeightFormat::FP8: return "channel";
    case WeightFormat::FP8Block: return "block";
    default: return "group";
  }
}

}  // namespace

Conventions declared_conventions(const ModelFiles& model) {
  if (!model.config_text.empty()) {
    const fs::path file = model.folder / kConfigFile;
    const Json config = parse_json_object(file, model.config_text);
    if (const Json* settings = find_settings(config)) {
      if (member(config, "expert_dtype") == "fp4") {
        fail_file(file, "unknown scheme: the experts are fp4, in a layout of their own");
      }
      // Some ModelOpt releases name no method.
      Conventions conventions =
          read_settings(file, *settings, settings->contains("quant_algo") ? kModelOpt : "");
      if (!conventions.empty()) return conventions;
    }
  }
  for (const auto& [name, method] : kSideConfigs) {
    const auto text = model.side_config_texts.find(name);
    if (text == model.side_config_texts.end()) continue;
    const fs::path file = model.folder / name;
    return read_settings(file, parse_json_object(file, text->second), method);
  }
  return {};
}

void erase_quantization_config(Json& config) {
  for (const char* key : kSettingsKeys) {
    config.erase(key);
    if (member(config, "text_config").is_object()) config["text_config"].erase(key);
  }
}

void set_quantization_config(Json& config, const Convention& convention,
                             const std::vector<std::string>& ignored) {
  Json weights = weight_settings(convention.format);
  weights["dynamic"] = false;
  weights["strategy"] = strategy_of(convention.format);
  if (is_microscaled(convention.format)) {
    weights["scale_dtype"] =
        convention.scales.dtype == DType::E4M3 ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  const Json group = {{"format", convention.config_name},
                      {"targets", Json::array({"Linear"})},
                      {"weights", weights},
                      {"input_activations", nullptr},
                      {"output_activations", nullptr}};
  erase_quantization_config(config);
  config[kSettingsKeys[0]] = {{"quant_method", convention.scheme},
                              {"format", convention.config_name},
                              {"quantization_status", "compressed"},
                              {"config_groups", {{"group_0", group}}},
                              {"ignore", ignored}};
}

}  // namespace sluice
