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
  /// The type of a multimodal model that has this one's settings under text_config.
  const char* wrapper_type = nullptr;
  bool varies_by_layer = false;  ///< `complete` reads per_layer_config.
};

/// Those with MLA, which are in latent_families.cpp.
Family deepseek_v3_family();
Family deepseek_v32_family();
Family glm_moe_dsa_family();

/// Those with recurrent layers, in hybrid_families.cpp.
Family qwen3_5_family();
Family qwen3_5_moe_family();
Family kimi_linear_family();
Family nemotron_h_family();

/// In gemma_families.cpp.
Family gemma3_family();
Family gemma4_family();

/// Gives every layer MLA.
void use_latent_attention(const Json& json, Config& config);

/// DeepSeek V3's: sigmoid scores, a selection bias, and groups of experts.
void use_sigmoid_routing(const Json& json, Config& config);

/// Refuses one that the decoder does not run.
const Family& family_of(const Json& model_type);

}  // namespace decoder
