#include "formats/quantization_config.hpp"

#include <array>

namespace sluice {
namespace {

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

}  // namespace

void erase_quantization_config(Json& config) {
  for (const char* key : kSettingsKeys) {
    config.erase(key);
    if (member(config, "text_config").is_object()) config["text_config"].erase(key);
  }
}

}  // namespace sluice
