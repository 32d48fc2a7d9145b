// The families that mix recurrent layers with attention.

#include "families.hpp"
#include "rotary.hpp"

namespace decoder {
namespace {

std::optional<bool> is_listed_as_recurrent(const Json& json, size_t layer) {
  return is_listed_as(json, "layer_types", layer, "full_attention", "linear_attention");
}

/// Gives settings their usual names, where a model's makers have others.
Json renamed(Json json, const Json& usual_names) {
  for (const auto& [key, usual] : usual_names.items()) {
    if (json.contains(key)) json[usual.get<std::string>()] = Json(json[key]);
  }
  return json;
}

void qwen3_5(const Json& json, Config& config) {
  require_default(json, "attn_output_gate", true);
  if (at(json, "output_gate_type") != "swish") require_default(json, "output_gate_type", "silu");
  // For text, M-RoPE's three positions are the same.
  config.rotaries = {partial_rotary(json, config.layers[0].head_dim)};
  config.norm_offset = 1;
  config.head_norms = config.output_gate = true;
  config.recurrent.spec = {.rule = sluice::Recurrence::GatedDelta,
                           .heads = count(json, "linear_num_value_heads", 32),
                           .key_heads = count(json, "linear_num_key_heads", 16),
                           .key_dim = count(json, "linear_key_head_dim", 128),
                           .value_dim = count(json, "linear_value_head_dim", 128),
                           .conv_width = count(json, "linear_conv_kernel_dim", 4),
                           .norm = sluice::GatedNorm::ThenSilu};
  const int64_t period = count(json, "full_attention_interval", 4);
  for (size_t index = 0; index < config.layers.size(); ++index) {
    if (is_listed_as_recurrent(json, index).value_or((index + 1) % period != 0))
      config.layers[index].mixing = Mixing::Recurrent;
  }
}

void qwen3_5_moe(const Json& json, Config& config) {
  qwen3_5(json, config);
  require_default(json, "norm_topk_prob", true);
  config.routing = {.top_k = count(json, "num_experts_per_tok", 8), .renormalize = true};
  config.names.shared_expert = "shared_expert";
  config.gates_shared_expert = true;
  for (LayerConfig& layer : config.layers) layer.experts = count(json, "num_experts", 256);
}

/// Its makers list the layers of each kind, counting from 1.
bool is_kda_layer(const Json& json, size_t index) {
  if (const auto listed = is_listed_as_recurrent(json, index)) return *listed;
  const Json own = at(json, "linear_attn_config");
  if (!own.contains("kda_layers") || !own.contains("full_attn_layers"))
    return index == 0 || index % 4 != 0;
  const auto lists = [&](const char* key) {
    return std::ranges::count(own[key], Json(index + 1)) > 0;
  };
  if (lists("kda_layers") == lists("full_attn_layers"))
    refuse("linear_attn_config", "each layer in either kda_layers or full_attn_layers", own);
  return lists("kda_layers");
}

void kimi_linear(const Json& stated, Config& config) {
  const Json json = renamed(stated, {{"moe_renormalize", "norm_topk_prob"},
                                     {"num_expert_group", "n_group"},
                                     {"num_experts", "num_local_experts"},
                                     {"num_experts_per_token", "num_experts_per_tok"},
                                     {"num_shared_experts", "n_shared_experts"}});
  require_default(json, "mla_use_nope", true);
  require_default(json, "moe_router_activation_func", "sigmoid");
  require_default(json, "moe_layer_freq", 1);
  use_latent_attention(json, config);
  use_sigmoid_routing(json, config);
  if (whole_number(json, "n_shared_experts", 1) > 0) config.names.shared_expert = "shared_experts";

  const Json own = at(json, "linear_attn_config");
  const int64_t heads = count(own, "num_heads", count(json, "linear_num_heads", 32));
  const int64_t dim = count(own, "head_dim", count(json, "linear_head_dim", 128));
  config.recurrent.spec = {
      .rule = sluice::Recurrence::Kda,
      .heads = heads,
      .key_heads = heads,
      .key_dim = dim,
      .value_dim = dim,
      .conv_width = count(own, "short_conv_kernel_size", count(json, "linear_conv_kernel_dim", 4)),
      .norm = sluice::GatedNorm::ThenSigmoid};
  const auto first_sparse = static_cast<size_t>(whole_number(json, "first_k_dense_replace", 1));
  for (size_t index = 0; index < config.layers.size(); ++index) {
    LayerConfig& layer = config.layers[index];
    layer.rotary.reset();
    if (is_kda_layer(json, index)) layer.mixing = Mixing::Recurrent;
    if (is_listed_as(json, "mlp_layer_types", index, "dense", "sparse")
            .value_or(index >= first_sparse))
      layer.experts = count(json, "num_local_experts", 256);
  }
}

/// A letter for each of Nemotron's layers: M for Mamba2, * for attention, - for an MLP and E for
/// experts.
std::string layer_letters(const Json& json) {
  const Json types = at(json, "layers_block_type");
  if (types.is_null()) {
    const Json& pattern = json["hybrid_override_pattern"];
    std::string letters = pattern.is_string() ? pattern.get<std::string>() : "";
    if (letters.empty() || letters.find_first_not_of("M*-E") != std::string::npos)
      refuse("hybrid_override_pattern", "M, *, - or E for each layer", pattern);
    return letters;
  }
  const Json by_type{{"linear_attention", "M"}, {"mamba", "M"}, {"full_attention", "*"},
                     {"attention", "*"},        {"mlp", "-"},   {"moe", "E"}};
  std::string letters;
  for (const Json& type : types) {
    if (type.is_string()) letters += by_type.value(type.get<std::string>(), "");
  }
  if (letters.empty() || letters.size() != types.size())
    refuse("layers_block_type", "linear_attention, full_attention, mlp or moe for each layer",
           types);
  return letters;
}

void use_step_limits(const Json& limits, RecurrentConfig& recurrent) {
  if (limits.is_null()) return;
  const bool is_pair = limits.is_array() && limits.size() == 2 && limits[0].is_number();
  const bool is_open = is_pair && at(limits[1], "__float__") == "Infinity";
  if (!is_pair || limits[0] < 0 || !(is_open || (limits[1].is_number() && limits[0] <= limits[1])))
    refuse("time_step_limit", "the least step and the greatest", limits);
  recurrent.min_step = limits[0];
  if (!is_open) recurrent.max_step = limits[1].get<float>();
}

/// Each layer is one half of another model's.
void nemotron_h(const Json& stated, Config& config) {
  const Json json = renamed(stated, {{"layer_types", "layers_block_type"},
                                     {"num_local_experts", "n_routed_experts"},
                                     {"mamba_n_groups", "n_groups"},
                                     {"mamba_d_conv", "conv_kernel"},
                                     {"mamba_dt_limit", "time_step_limit"},
                                     {"mamba_conv_bias", "use_conv_bias"}});
  require_default(json, "mlp_hidden_act", "relu2");
  if (at(json, "mamba_hidden_act") != "swish") require_default(json, "mamba_hidden_act", "silu");
  require_default(json, "sliding_window", Json());
  config.epsilon = static_cast<float>(number(json, "layer_norm_epsilon", 1e-5));
  config.names = {.embedding = "embeddings",
                  .final_norm = "norm_f",
                  .mixer_norm = "norm",
                  .attention = "mixer",
                  .feed_forward_norm = "norm",
                  .mlp = "mixer",
                  .shared_expert = "shared_experts"};
  config.gate = {sluice::GateFunction::ReLU2};
  config.mlp_bias = flag(json, "mlp_bias");
  config.latent_experts = !at(json, "moe_latent_size").is_null();
  use_sigmoid_routing(json, config);
  config.recurrent = {.spec = {.rule = sluice::Recurrence::Mamba2,
                               .heads = count(json, "mamba_num_heads", 128),
                               .key_heads = count(json, "n_groups", 8),
                               .key_dim = count(json, "ssm_state_size", 128),
                               .value_dim = count(json, "mamba_head_dim", 64),
                               .conv_width = count(json, "conv_kernel", 4),
                               .norm = sluice::GatedNorm::AfterSilu},
                      .projection_bias = flag(json, "use_bias"),
                      .conv_bias = flag(json, "use_conv_bias", true)};
  use_step_limits(at(json, "time_step_limit"), config.recurrent);

  LayerConfig layer = config.layers[0];
  layer.rotary.reset();
  config.layers.clear();
  for (const char letter : layer_letters(json)) {
    layer.has_feed_forward = letter == '-' || letter == 'E';
    layer.mixing = letter == 'M' ? Mixing::Recurrent : Mixing::Attention;
    if (layer.has_feed_forward) layer.mixing = Mixing::None;
    layer.experts = letter == 'E' ? count(json, "n_routed_experts", 8) : 0;
    config.layers.push_back(layer);
  }
}

}  // namespace

Family qwen3_5_family() {
  return {"qwen3_5_text",
          {{"max_position_embeddings", 32768},
           {"num_key_value_heads", 4},
           {"head_dim", 256},
           {"partial_rotary_factor", 0.25}},
          qwen3_5,
          "qwen3_5"};
}

Family qwen3_5_moe_family() {
  return {"qwen3_5_moe_text", with(qwen3_5_family().defaults, {{"num_key_value_heads", 2}}),
          qwen3_5_moe, "qwen3_5_moe"};
}

Family kimi_linear_family() {
  return {"kimi_linear",
          {{"num_key_value_heads", 32},
           {"kv_lora_rank", 512},
           {"qk_nope_head_dim", 128},
           {"qk_rope_head_dim", 64},
           {"v_head_dim", 128},
           {"num_experts_per_tok", 8},
           {"routed_scaling_factor", 2.446},
           {"rms_norm_eps", 1e-5}},
          kimi_linear};
}

Family nemotron_h_family() {
  return {"nemotron_h",
          {{"num_hidden_layers", 1},  // Their types count them.
           {"hybrid_override_pattern", "ME*-"},
           {"num_key_value_heads", 8},
           {"head_dim", 128},
           {"num_experts_per_tok", 2}},
          nemotron_h};
}

}  // namespace decoder
