// The families with multi-head latent attention.

#include "families.hpp"
#include "rotary.hpp"

namespace decoder {
namespace {

/// What all three share. A layer has experts if `mlp_layer_types` says so, where that is heeded.
void latent_layers(const Json& json, Config& config, bool heeds_layer_types) {
  use_latent_attention(json, config);
  config.rotaries = {shared_rotary(json, config.latent.rotary_dim)};
  config.latent.scale *= static_cast<float>(latent_logit_growth(json));
  use_sigmoid_routing(json, config);
  if (whole_number(json, "n_shared_experts", 1) > 0) config.names.shared_expert = "shared_experts";
  const auto first_sparse = static_cast<size_t>(whole_number(json, "first_k_dense_replace", 3));
  for (size_t index = 0; index < config.layers.size(); ++index) {
    std::optional<bool> is_sparse;
    if (heeds_layer_types)
      is_sparse = is_listed_as(json, "mlp_layer_types", index, "dense", "sparse");
    if (!is_sparse.value_or(index >= first_sparse)) continue;
    const int64_t routed = count(json, "n_routed_experts", 256);
    config.layers[index].experts = count(
        json, "num_local_experts", heeds_layer_types ? count(json, "num_experts", routed) : routed);
  }
}

void deepseek_v3(const Json& json, Config& config) {
  latent_layers(json, config, false);
  config.latent.interleaved = flag(json, "rope_interleave", true);
}

void sparse_layers(const Json& json, Config& config, bool interleaved) {
  if (json["q_lora_rank"].is_null()) refuse("q_lora_rank", "a positive number", Json());
  latent_layers(json, config, true);
  config.indexer = {count(json, "index_n_heads"), count(json, "index_head_dim"),
                    count(json, "index_topk"), interleaved};
  for (size_t index = 0; index < config.layers.size(); ++index) {
    is_listed_as(json, "layer_types", index, "indexed_attention", "deepseek_sparse_attention");
    config.layers[index].indexes = true;
  }
}

void deepseek_v32(const Json& json, Config& config) { sparse_layers(json, config, false); }

/// Whether a layer of GLM takes the keys that an earlier one chose.
bool shares_index(const Json& json, int64_t layer) {
  const Json pattern = at(json, "index_topk_pattern");
  if (at(json, "indexer_types").is_null() && pattern.is_string()) {
    const std::string letters = pattern;
    if (layer >= std::ssize(letters) || (letters[layer] != 'F' && letters[layer] != 'S'))
      refuse("index_topk_pattern", "F or S for each layer", pattern);
    return letters[layer] == 'S';
  }
  for (const char* key : {"indexer_types", "index_topk_pattern"}) {
    if (const auto shares = is_listed_as(json, key, layer, "full", "shared")) return *shares;
  }
  const int64_t period = std::max<int64_t>(whole_number(json, "index_topk_freq", 1), 1);
  return std::max<int64_t>(layer - whole_number(json, "index_skip_topk_offset", 2) + 1, 0) %
             period !=
         0;
}

void glm_moe_dsa(const Json& json, Config& config) {
  sparse_layers(json, config, true);
  for (int64_t index = 0; index < std::ssize(config.layers); ++index)
    config.layers[index].indexes = !shares_index(json, index);
  if (!config.layers[0].indexes) refuse("indexer_types", "full for the first layer", "shared");
}

}  // namespace

void use_latent_attention(const Json& json, Config& config) {
  if (config.layers[0].kv_heads != config.query_heads)
    refuse("num_key_value_heads", "num_attention_heads", json["num_key_value_heads"]);
  LatentConfig& latent = config.latent;
  latent = {.query_rank = at(json, "q_lora_rank").is_null() ? 0 : count(json, "q_lora_rank"),
            .latent_dim = count(json, "kv_lora_rank"),
            .plain_dim = count(json, "qk_nope_head_dim"),
            .rotary_dim = count(json, "qk_rope_head_dim"),
            .value_dim = count(json, "v_head_dim")};
  latent.scale = static_cast<float>(1 / std::sqrt(latent.plain_dim + latent.rotary_dim));
  for (LayerConfig& layer : config.layers) layer.mixing = Mixing::Latent;
}

Family deepseek_v3_family() {
  return {"deepseek_v3",
          {{"max_position_embeddings", 4096},
           {"num_key_value_heads", 128},
           {"q_lora_rank", 1536},
           {"kv_lora_rank", 512},
           {"qk_nope_head_dim", 128},
           {"qk_rope_head_dim", 64},
           {"v_head_dim", 128},
           {"num_experts_per_tok", 8},
           {"n_group", 8},
           {"topk_group", 4},
           {"routed_scaling_factor", 2.5}},
          deepseek_v3};
}

Family deepseek_v32_family() {
  return {"deepseek_v32",
          with(deepseek_v3_family().defaults, {{"max_position_embeddings", 163840},
                                               {"index_n_heads", 64},
                                               {"index_head_dim", 128},
                                               {"index_topk", 2048}}),
          deepseek_v32};
}

Family glm_moe_dsa_family() {
  return {"glm_moe_dsa",
          with(deepseek_v32_family().defaults, {{"max_position_embeddings", 202752},
                                                {"num_key_value_heads", 64},
                                                {"q_lora_rank", 2048},
                                                {"qk_nope_head_dim", 192},
                                                {"v_head_dim", 256},
                                                {"n_group", 1},
                                                {"topk_group", 1},
                                                {"index_n_heads", 32},
                                                {"rms_norm_eps", 1e-5}}),
          glm_moe_dsa};
}

}  // namespace decoder
