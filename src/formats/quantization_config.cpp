#include "formats/quantization_config.hpp"

#include "formats/config_schemes.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

const char* strategy_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::NVFP4: return "tensor_group";
    case WeightFormat::FP8: return "channel";
    case WeightFormat::FP8Block: return "block";
    default: return "group";
  }
}

}  // namespace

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
