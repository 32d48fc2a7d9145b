#include "families.hpp"

#include <algorithm>

#include "rotary.hpp"

namespace decoder {
namespace {

bool qwen_may_slide(const Json& json) {
  return flag(json, "use_sliding_window") && !json["sliding_window"].is_null();
}

const char* experts_key(const Json& json) {
  return json.contains("num_experts") ? "num_experts" : "num_local_experts";
}

void llama(const Json& json, Config& config) {
  config.rotaries = {shared_rotary(json, config.layers[0].head_dim)};
  config.mlp_bias = flag(json, "mlp_bias");
}

void qwen3(const Json& json, Config& config) {
  config.rotaries = {shared_rotary(json, config.layers[0].head_dim)};
  config.head_norms = true;
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    std::optional<bool> slides = is_listed_as_sliding(json, layer);
    if (!slides && qwen_may_slide(json)) {
      const Json& first = json["max_window_layers"];
      if (!first.is_number()) refuse("max_window_layers", "a number", first);
      slides = first <= layer;
    }
    if (slides != true) continue;
    if (!flag(json, "use_sliding_window"))
      refuse("use_sliding_window", "true, as layer_types slide", false);
    config.layers[layer].window = sliding_window(json);
  }
}

/// It pays no heed to layer_types.
void qwen3_moe(const Json& json, Config& config) {
  config.rotaries = {shared_rotary(json, config.layers[0].head_dim)};
  config.head_norms = true;
  config.routing.top_k = count(json, "num_experts_per_tok");
  config.routing.renormalize = flag(json, "norm_topk_prob");
  const Json dense = at(json, "mlp_only_layers");
  if (!dense.is_null() && !dense.is_array()) refuse("mlp_only_layers", "a list", dense);
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    if (qwen_may_slide(json)) config.layers[layer].window = sliding_window(json);
    if (at(json, experts_key(json)) != 0 && std::ranges::count(dense, Json(layer)) == 0 &&
        (layer + 1) % count(json, "decoder_sparse_step", 1) == 0) {
      config.layers[layer].experts = count(json, experts_key(json), 128);
    }
  }
}

void gpt_oss(const Json& json, Config& config) {
  if (at(json, "rope_scaling").empty() && at(json, "rope_parameters").is_null()) {
    refuse("rope_parameters", "gpt-oss's YaRN settings", Json());
  }
  config.rotaries = {shared_rotary(json, config.layers[0].head_dim)};
  config.expert_bias = true;
  config.names.router = "router";
  config.routing.top_k = count(json, "num_experts_per_tok");
  config.routing.scoring = sluice::Scoring::TopKThenSoftmax;
  config.gate = {sluice::GateFunction::ClampedSwiGLU,
                 static_cast<float>(number(json, "swiglu_limit", 7))};
  config.stacked_gating = sluice::Gating::Interleaved;
  for (size_t index = 0; index < config.layers.size(); ++index) {
    LayerConfig& layer = config.layers[index];
    if (is_listed_as_sliding(json, index).value_or(index % 2 == 0))
      layer.window = sliding_window(json);
    layer.sinks = true;
    layer.experts = count(json, experts_key(json), 128);
  }
}

/// Its sliding layers have sinks, twice the KV heads and a RoPE of their own.
void mimo_v2_flash(const Json& stated, Config& config) {
  Json json = stated;
  if (at(json, "rope_parameters").is_null()) {
    json["rope_parameters"] = {{"full_attention", {{"rope_theta", 5e6}}},
                               {"sliding_attention", {{"rope_theta", 1e4}}}};
  }
  if (!at(json, "sliding_window_size").is_null()) {  // It leaves out the query's own key.
    json["sliding_window"] = count(json, "sliding_window_size", {}, 1 << 29) + 1;
  }
  for (const char* type : {"full_attention", "sliding_attention"}) {
    config.rotaries.push_back(rotary_of_layer_type(json, type, config.layers[0].head_dim, 0.334));
  }
  config.value_scale = static_cast<float>(number(json, "attention_value_scale", 1));
  config.output_bias = false;
  use_sigmoid_routing(json, config);
  for (size_t index = 0; index < config.layers.size(); ++index) {
    LayerConfig& layer = config.layers[index];
    layer.value_dim = count(json, "v_head_dim");
    if (is_listed_as_sliding(json, index).value_or(index > 0 && index % 6 != 5)) {
      layer.kv_heads *= 2;
      layer.window = sliding_window(json);
      layer.rotary = 1;
      layer.sinks = true;
    }
    if (is_listed_as(json, "mlp_layer_types", index, "dense", "sparse").value_or(index > 0)) {
      layer.experts = count(json, "num_local_experts", count(json, "n_routed_experts", 256));
    }
  }
}

}  // namespace

void use_sigmoid_routing(const Json& json, Config& config) {
  config.routing = {.top_k = count(json, "num_experts_per_tok"),
                    .scoring = sluice::Scoring::Sigmoid,
                    .renormalize = flag(json, "norm_topk_prob", true),
                    .groups = count(json, "n_group", 1),
                    .top_groups = count(json, "topk_group", 1)};
  config.selection_bias = true;
  config.routing_scale = static_cast<float>(number(json, "routed_scaling_factor", 1));
}

const Family& family_of(const Json& model_type) {
  static const std::vector<Family> families{{"llama", {{"max_position_embeddings", 2048}}, llama},
                                            {"qwen3",
                                             {{"max_position_embeddings", 32768},
                                              {"sliding_window", 4096},
                                              {"head_dim", 128},
                                              {"max_window_layers", 28}},
                                             qwen3},
                                            {"qwen3_moe",
                                             {{"max_position_embeddings", 32768},
                                              {"sliding_window", 4096},
                                              {"num_key_value_heads", 4},
                                              {"num_experts_per_tok", 8}},
                                             qwen3_moe},
                                            {"gpt_oss",
                                             {{"max_position_embeddings", 131072},
                                              {"sliding_window", 128},
                                              {"head_dim", 64},
                                              {"num_key_value_heads", 8},
                                              {"num_experts_per_tok", 4},
                                              {"attention_bias", true},
                                              {"rms_norm_eps", 1e-5},
                                              {"rope_theta", 15e4}},
                                             gpt_oss},
                                            {"mimo_v2_flash",
                                             {{"sliding_window", 129},
                                              {"head_dim", 192},
                                              {"v_head_dim", 128},
                                              {"num_key_value_heads", 4},
                                              {"num_experts_per_tok", 8},
                                              {"attention_value_scale", 0.707},
                                              {"rms_norm_eps", 1e-5}},
                                             mimo_v2_flash},
                                            deepseek_v3_family(),
                                            deepseek_v32_family(),
                                            glm_moe_dsa_family(),
                                            qwen3_5_family(),
                                            qwen3_5_moe_family(),
                                            kimi_linear_family(),
                                            nemotron_h_family(),
                                            gemma3_family(),
                                            gemma4_family()};
  std::string names;
  for (const Family& family : families) {
    const char* whole = family.wrapper_type ? family.wrapper_type : family.model_type;
    if (model_type == family.model_type || model_type == whole) return family;
    if (!names.empty()) names += &family == &families.back() ? " or " : ", ";
    names += whole;
  }
  refuse("model_type", names, model_type);
}

}  // namespace decoder
