// Gemma 3 and 4.

#include "families.hpp"
#include "rotary.hpp"

namespace decoder {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";

/// What both share. Every `period`th layer has full attention, unless layer_types says otherwise.
void gemma_layers(const Json& json, Config& config, int64_t period) {
  const Json& activation = json["hidden_activation"];
  if (activation != "gelu_pytorch_tanh" && activation != "gelu")
    refuse("hidden_activation", "gelu_pytorch_tanh or gelu", activation);
  config.gate = {activation == "gelu" ? sluice::GateFunction::GeGLU
                                      : sluice::GateFunction::GeGLUTanh};
  config.sandwich_norms = config.head_norms = true;
  config.names.feed_forward_norm = "pre_feedforward_layernorm";
  config.embedding_scale = std::sqrt(config.hidden);
  config.logit_cap = static_cast<float>(number(json, "final_logit_softcapping", 0));
  for (size_t index = 0; index < config.layers.size(); ++index) {
    if (is_listed_as_sliding(json, index).value_or((index + 1) % period != 0))
      config.layers[index].window = sliding_window(json);
  }
}

/// Gives each layer the RoPE of its type, over its own size of head.
void use_rotaries(const Json& json, const Json& by_type, Config& config) {
  if (!by_type.is_object() || !std::ranges::all_of(by_type, &Json::is_object))
    refuse("rope_parameters", "settings for each type of layer", by_type);
  std::map<std::pair<std::string, int64_t>, size_t> places;
  for (LayerConfig& layer : config.layers) {
    const std::string type = layer.window > 0 ? kSliding : kFull;
    const auto [place, is_new] = places.try_emplace({type, layer.head_dim}, places.size());
    layer.rotary = place->second;
    if (!is_new) continue;
    if (!by_type.contains(type)) refuse("rope_parameters", "settings for " + type, by_type);
    (void)number(by_type[type], "rope_theta");  // It has no default here.
    const Json settings{{"rope_parameters", by_type[type]},
                        {"max_position_embeddings", json["max_position_embeddings"]},
                        {"partial_rotary_factor", at(json, "partial_rotary_factor")}};
    config.rotaries.push_back(shared_rotary(settings, layer.head_dim));
  }
}

/// The first releases have a base for each type of layer, and scale only the full layers' RoPE.
Json gemma3_ropes(const Json& json) {
  Json ropes{{kFull, {{"rope_theta", number(json, "rope_theta", 1e6)}}},
             {kSliding, {{"rope_theta", number(json, "rope_local_base_freq", 1e4)}}}};
  if (const Json stated = at(json, "rope_parameters"); !stated.is_null()) ropes.merge_patch(stated);
  if (const Json scaling = at(json, "rope_scaling"); !scaling.empty()) {
    if (!scaling.contains("rope_type")) refuse("rope_scaling", "a rope_type", scaling);
    ropes.merge_patch({{kFull, scaling}});
  }
  return ropes;
}

void gemma3(const Json& json, Config& config) {
  require_default(json, "use_bidirectional_attention", false);
  // transformers passes over the first, and over the second in the multimodal model.
  require_default(json, "attn_logit_softcapping", Json());
  if (json["model_type"] == "gemma3") require_default(json, "final_logit_softcapping", Json());
  gemma_layers(json, config, count(json, "sliding_window_pattern", 6));
  config.norm_offset = 1;
  config.logit_scale = 1 / std::sqrt(number(json, "query_pre_attn_scalar"));
  use_rotaries(json, gemma3_ropes(json), config);
}

void resize_heads(const Json& changes, LayerConfig& layer) {
  layer.head_dim = layer.value_dim = count(changes, "head_dim", layer.head_dim);
  layer.kv_heads = count(changes, "num_key_value_heads", layer.kv_heads);
}

/// transformers saves the full layers' heads as changes to single layers.
void apply_per_layer_config(const Json& by_layer, Config& config) {
  for (const auto& [key, changes] : by_layer.items()) {
    char* end = nullptr;
    const size_t index = std::strtoull(key.c_str(), &end, 10);
    const size_t known = changes.count("head_dim") + changes.count("num_key_value_heads");
    if (key.empty() || *end != '\0' || index >= config.layers.size() || known != changes.size())
      refuse("per_layer_config", "head_dim or num_key_value_heads by layer", {{key, changes}});
    resize_heads(changes, config.layers[index]);
  }
}

void gemma4_attention(const Json& json, Config& config) {
  config.logit_scale = 1;
  config.value_norm = true;
  config.layers.back().window = 0;  // As in transformers, whatever layer_types says.
  const bool keys_are_values = flag(json, "attention_k_eq_v");
  for (LayerConfig& layer : config.layers) {
    if (layer.window > 0) continue;
    layer.keys_are_values = keys_are_values;
    if (json.contains("per_layer_config")) continue;
    layer.head_dim = layer.value_dim = count(json, "global_head_dim", 512);
    if (keys_are_values) layer.kv_heads = count(json, "num_global_key_value_heads", layer.kv_heads);
  }
  apply_per_layer_config(at(json, "per_layer_config"), config);

  const int64_t sharing = whole_number(json, "num_kv_shared_layers", 0);
  const auto first = config.layers.end() - std::min(sharing, std::ssize(config.layers));
  for (auto layer = first; layer != config.layers.end(); ++layer) {
    layer->shares_cache = true;
    if (std::ranges::count(config.layers.begin(), first, layer->window, &LayerConfig::window) == 0)
      refuse("num_kv_shared_layers", "a number that leaves a cache of each layer type", sharing);
  }
}

void gemma4(const Json& json, Config& config) {
  require_default(json, "use_bidirectional_attention", "vision");  // That leaves text causal.
  if (!at(json, "rope_scaling").empty()) refuse("rope_scaling", "none", json["rope_scaling"]);
  gemma_layers(json, config, 6);
  gemma4_attention(json, config);
  const Json ropes = at(json, "rope_parameters");
  const Json usual{
      {kSliding, {{"rope_theta", 1e4}}},
      {kFull,
       {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
  use_rotaries(json, ropes.is_null() ? usual : ropes, config);
  config.layer_scalars = true;
  config.per_layer_width = whole_number(json, "hidden_size_per_layer_input", 0);
  if (!flag(json, "enable_moe_block")) return;
  config.experts_beside_mlp = true;
  config.routing = {.top_k = count(json, "top_k_experts"), .renormalize = true};
  for (LayerConfig& layer : config.layers) layer.experts = count(json, "num_experts");
}

/// Gemma 3's own files leave out all that has these values.
Json gemma_defaults() {
  return {{"hidden_size", 2304},
          {"num_attention_heads", 8},
          {"num_key_value_heads", 4},
          {"head_dim", 256},
          {"hidden_activation", "gelu_pytorch_tanh"},
          {"max_position_embeddings", 131072},
          {"tie_word_embeddings", true}};
}

}  // namespace

Family gemma3_family() {
  const Json own{
      {"num_hidden_layers", 26}, {"sliding_window", 4096}, {"query_pre_attn_scalar", 256}};
  return {"gemma3_text", with(gemma_defaults(), own), gemma3, "gemma3"};
}

Family gemma4_family() {
  const Json own{
      {"num_hidden_layers", 30}, {"sliding_window", 512}, {"hidden_size_per_layer_input", 256}};
  return {"gemma4_text", with(gemma_defaults(), own), gemma4, "gemma4", true};
}

}  // namespace decoder
