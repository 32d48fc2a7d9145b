#include "formats/quantization_config.hpp"

#include <cctype>

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Conventions = std::vector<const Convention*>;

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

bool equal_ignoring_case(std::string_view a, std::string_view b) {
  return std::ranges::equal(
      a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

const Convention* find_convention(const fs::path& file, std::string_view scheme,
                                  std::string_view key, const Json& value) {
  std::string known;
  for (const Convention& convention : kQuantizedConventions) {
    if (convention.scheme != scheme) continue;
    if (equal_ignoring_case(convention.config_name, text_of(value))) return &convention;
    known += concat(known.empty() ? "" : " or ", convention.config_name);
  }
  fail_file(file, "unknown ", scheme, " scheme: expected ", key, " ", known, ", got ",
            describe(value));
}

/// A setting may be left out, but may not contradict the format.
void require_setting(const fs::path& file, const Json& settings, std::string_view key,
                     const Json& expected, const Convention& convention) {
  const Json& value = member(settings, key);
  if (!value.is_null() && value != expected) {
    fail_file(file, key, ": expected ", describe(expected), " for ", convention.config_name,
              ", got ", describe(value));
  }
}

Conventions read_modelopt(const fs::path& file, const Json& outer) {
  const Json& settings = outer.contains("quantization") ? outer["quantization"] : outer;
  Conventions conventions;
  const auto add = [&](const Json& group) {
    Json algorithm = member(group, "quant_algo");
    if (algorithm.is_null()) return;  // Only the KV cache is quantised.
    if (equal_ignoring_case(text_of(algorithm), "W4A16_NVFP4")) algorithm = "NVFP4";
    const Convention* convention = find_convention(file, kModelOpt, "quant_algo", algorithm);
    require_setting(file, group, "group_size", scale_block(convention->format), *convention);
    if (std::ranges::count(conventions, convention) == 0) conventions.push_back(convention);
  };
  if (equal_ignoring_case(text_of(member(settings, "quant_algo")), "MIXED_PRECISION")) {
    for (const Json& layer : member(settings, "quantized_layers")) add(layer);
  } else {
    add(settings);
  }
  return conventions;
}

/// What compressed-tensors says of the weights of a format.
Json weight_settings(WeightFormat format) {
  return {
      {"num_bits", 4}, {"type", "float"}, {"symmetric", true}, {"group_size", scale_block(format)}};
}

Conventions read_compressed_tensors(const fs::path& file, const Json& settings) {
  if (!member(settings, "transform_config").empty()) {
    fail_file(file, "unknown scheme: the weights are rotated by a transform_config");
  }
  const Json& sparsity = member(member(settings, "sparsity_config"), "format");
  if (!sparsity.is_null() && sparsity != "dense") {
    fail_file(file, "unknown scheme: the weights are stored sparse, as ", describe(sparsity));
  }
  const Json& shared_format = member(settings, "format");
  const Json& groups = member(settings, "config_groups");
  if (groups.empty() && !shared_format.is_null() && shared_format != "dense") {
    return {find_convention(file, kCompressedTensors, "format", shared_format)};
  }
  Conventions conventions;
  for (const Json& group : groups) {
    const Json& weights = member(group, "weights");
    if (group.is_object() && weights.is_null()) continue;  // Only activations are quantised.
    const bool has_own = shared_format.is_null() || shared_format == "mixed-precision";
    const Convention* convention = find_convention(
        file, kCompressedTensors, "format", has_own ? member(group, "format") : shared_format);
    const Json expected = weight_settings(convention->format);
    for (const auto& [key, value] : expected.items()) {
      require_setting(file, weights, key, value, *convention);
    }
    conventions.push_back(convention);
  }
  return conventions;
}

const Json* find_settings(const Json& config) {
  for (const Json* holder : {&config, &member(config, "text_config")}) {
    for (const char* key : kSettingsKeys) {
      if (!member(*holder, key).empty()) return &member(*holder, key);
    }
  }
  return nullptr;
}

}  // namespace

Conventions declared_conventions(const ModelFiles& model) {
  if (!model.config_text.empty()) {
    const fs::path file = model.folder / kConfigFile;
    const Json config = parse_json_object(file, model.config_text);
    if (const Json* settings = find_settings(config)) {
      const Json& method = member(*settings, "quant_method");
      if (text_of(method) == kCompressedTensors) return read_compressed_tensors(file, *settings);
      // Some ModelOpt releases name no method.
      if (text_of(method).starts_with(kModelOpt) ||
          (method.is_null() && settings->contains("quant_algo"))) {
        Conventions conventions = read_modelopt(file, *settings);
        if (!conventions.empty()) return conventions;
      } else {
        fail_file(file, "unknown scheme: expected quant_method ", kModelOpt, " or ",
                  kCompressedTensors, ", got ", describe(method));
      }
    }
  }
  if (model.modelopt_config_text.empty()) return {};
  const fs::path file = model.folder / kModelOptConfigFile;
  return read_modelopt(file, parse_json_object(file, model.modelopt_config_text));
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
  weights["strategy"] = convention.global_scale.suffix.empty() ? "group" : "tensor_group";
  weights["scale_dtype"] =
      convention.scales.dtype == DType::E4M3 ? "torch.float8_e4m3fn" : "torch.uint8";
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
