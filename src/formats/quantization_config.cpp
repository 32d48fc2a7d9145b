#include "formats/quantization_config.hpp"

#include <array>

namespace sluice {
namespace {

// Early versions of compressed-tensors wrote the second.
constexpr std::array kSettingsKeys = {"quantization_config", "compression_config"};

}  // namespace

void erase_quantization_config(Json& config) {
  if (!config.is_object()) return;
  for (const char* key : kSettingsKeys) config.erase(key);
  for (Json& part : config) erase_quantization_config(part);
}

}  // namespace sluice
