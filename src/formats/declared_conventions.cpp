#include "formats/config_schemes.hpp"

namespace sluice {
namespace {

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

/// The settings of a config and of the configs of its parts, such as text_config.
void collect_settings(const Settings& config, std::vector<Settings>& found) {
  const size_t before = found.size();
  std::vector<Settings> parts;
  for (const std::string& key : config.keys()) {
    if (std::ranges::count(kSettingsKeys, key) > 0) {
      if (!config[key].empty()) found.push_back(config.section(key));
    } else if (config[key].is_object()) {
      parts.push_back(config.section(key));
    }
  }
  for (const Settings& part : parts) collect_settings(part, found);
  if (found.size() > before && config["expert_dtype"] == "fp4") {
    config.refuse("expert_dtype", "unknown scheme: the experts are fp4, in a layout of their own");
  }
}

/// Whether both methods can describe the same tensors.
bool are_related_methods(std::string_view method, std::string_view other) {
  const auto packs_qweight = [](std::string_view each) {
    return each == kGptq || each == kAwq || each == kAutoRound;
  };
  return method == other || (packs_qweight(method) && packs_qweight(other));
}

/// Loaders differ in which of a model's configs they read, so none may say what another lacks.
class Declarations {
 public:
  void add_from_config(const Settings& settings) {
    // Some ModelOpt releases name no method.
    const std::string_view method = settings.mentions("quant_algo") ? kModelOpt : "";
    add(settings, method, read_settings(settings, method));
  }

  void add_from_side_file(const Settings& settings, std::string_view method) {
    // Another producer's file was left behind by an earlier form of the model.
    if (!conventions_.empty() && !are_related_methods(method_, method_of(settings, method))) return;
    const Conventions found = read_settings(settings, method);
    if (conventions_.empty()) return add(settings, method, found);
    const bool states_layout = settings.has("checkpoint_format") || settings.has("format");
    if (!found.empty() && states_layout) require_same_zeros(settings, found.front());
  }

  [[nodiscard]] Conventions conventions() && { return std::move(conventions_); }

 private:
  void add(const Settings& settings, std::string_view method, const Conventions& found) {
    if (found.empty()) return;
    if (conventions_.empty()) {
      method_ = method_of(settings, method);
      source_ = settings.file().filename();
    }
    require_same_zeros(settings, found.front());
    for (const Convention& convention : found) {
      if (std::ranges::count(conventions_, convention) == 0) conventions_.push_back(convention);
    }
  }

  /// No tensor can tell GPTQ's versions apart.
  void require_same_zeros(const Settings& settings, const Convention& convention) const {
    if (conventions_.empty()) return;
    const Convention& first = conventions_.front();
    if (convention.scheme == first.scheme && first.scheme == kGptq &&
        convention.int4_layout != first.int4_layout) {
      settings.refuse("checkpoint_format", "expected ", first.config_name, " as in ", source_,
                      ", got ", convention.config_name);
    }
  }

  Conventions conventions_;
  std::string method_;
  std::string source_;
};

}  // namespace

Conventions declared_conventions(const ModelFiles& model) {
  Declarations declarations;
  const std::filesystem::path config_file = model.folder / kConfigFile;
  const Json model_config = parse_config(model.folder, model.config_text);
  std::vector<Settings> found;
  collect_settings({config_file, model_config}, found);
  for (const Settings& settings : found) declarations.add_from_config(settings);
  for (const auto& [name, method] : kSideConfigs) {
    const auto text = model.side_config_texts.find(name);
    if (text == model.side_config_texts.end()) continue;
    const std::filesystem::path file = model.folder / name;
    const Json config = parse_json_object(file, text->second);
    declarations.add_from_side_file({file, config}, method);
  }
  return std::move(declarations).conventions();
}

void erase_quantization_config(Json& config) {
  if (!config.is_object()) return;
  for (const char* key : kSettingsKeys) config.erase(key);
  for (Json& part : config) erase_quantization_config(part);
}

}  // namespace sluice
