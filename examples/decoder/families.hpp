#pragma once

#include "config.hpp"
#include "settings.hpp"

namespace decoder {

struct Family {
  const char* model_type;
  /// What transformers takes for the settings that a config leaves out.
  Json defaults;
  /// Adds its own to what all families share. Each layer starts with full attention and an MLP.
  void (*complete)(const Json& json, Config& config);
};

/// Those with MLA, which are in latent_families.cpp.
Family deepseek_v3_family();
Family deepseek_v32_family();
Family glm_moe_dsa_family();

/// DeepSeek V3's: sigmoid scores, a selection bias, and groups of experts.
void use_sigmoid_routing(const Json& json, Config& config);

/// Refuses one that the decoder does not run.
const Family& family_of(const Json& model_type);

}  // namespace decoder
