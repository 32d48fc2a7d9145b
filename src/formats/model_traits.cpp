#include "formats/model_traits.hpp"

#include <algorithm>

namespace sluice {
namespace {

using ModelTypes = std::initializer_list<std::string_view>;

bool has_model_type(const Json& config, ModelTypes types) {
  if (!config.is_object()) return false;
  const Json& type = member(config, "model_type");
  if (type.is_string() && std::ranges::count(types, type.get_ref<const std::string&>()) > 0) {
    return true;
  }
  return std::ranges::any_of(config, [&](const Json& part) { return has_model_type(part, types); });
}

void add_expert_traits(const Json& config, ModelTraits& traits) {
  // clang-format off
  const ModelTypes merged_by_projection = {
      "afmoe", "axk1", "axk2", "bailing_hybrid", "beam", "cohere2_moe", "deepseek_ocr2",
      "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "dots3_note_text", "ernie4_5_moe",
      "exaone_moe", "flex_olmo", "flint", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm5_next",
      "glm5_next_text", "glm_moe_dsa", "hunyuan_v1_moe", "hy_v3", "jamba", "kimi_k25", "kolibri1",
      "kolibri1_1", "laguna", "longcat_flash", "mellum", "mimo_v2_flash", "minicpm5_moe",
      "nemotron_h", "olmoe", "param2moe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe",
      "qwen3_next", "qwen3_omni_moe", "qwen3_omni_moe_text", "qwen3_omni_moe_thinker",
      "qwen4_exp_text", "qwen4_moe_text", "sarvam_mla", "sarvam_moe", "solar_open",
      "unlimited_ocr"};
  const ModelTypes merged_by_number = {
      "deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "minimax_m2", "minimax_m3_vl",
      "mistral_large4_text", "mixtral", "phimoe"};
  // clang-format on
  if (has_model_type(config, merged_by_projection)) {
    traits.expert_loading = ExpertLoading::Merged;
  } else if (has_model_type(config, merged_by_number)) {
    traits.expert_loading = ExpertLoading::Merged;
    traits.expert_leaves = {.gate = "w1", .up = "w3", .down = "w2"};
  } else if (has_model_type(config, {"llama4", "llama4_text"})) {
    traits.expert_loading = ExpertLoading::Sequential;
  } else if (has_model_type(config, {"gpt_oss"})) {
    traits.expert_loading = ExpertLoading::Blocks;
  }
}

std::vector<std::string_view> find_reshaped_leaves(const Json& config) {
  if (has_model_type(config, {"param2moe", "sarvam_moe"})) return {"query_key_value"};
  if (has_model_type(config, {"mistral_large4"})) return {"wq", "wk"};
  if (has_model_type(config, {"lara_mini"})) return {"in_proj"};
  if (has_model_type(config, {"jina_embeddings_v3", "nomic_bert"})) return {"Wqkv"};
  if (has_model_type(config, {"gte"})) return {"qkv_proj", "up_gate_proj"};
  if (has_model_type(config, {"minimax_m3_vl"})) return {"gate_proj", "up_proj"};
  return {};
}

std::string_view find_rearranged_weights(const Json& config) {
  if (has_model_type(config, {"bailing_hybrid", "glm5_next", "glm5_next_text", "kimi_linear",
                              "olmo_hybrid"})) {
    return "q_conv1d.";
  }
  if (has_model_type(config, {"qwen4_exp_text", "qwen4_moe_text"})) return "embedding.shard_";
  if (has_model_type(config, {"inkling2_text", "inkling2_loop_text"})) return "unembed.";
  if (has_model_type(config, {"minimax_m3_vl", "step3p7"})) return ".gate_proj.";
  return has_model_type(config, {"ovis2_5"}) ? "vte." : "";
}

}  // namespace

ModelTraits model_traits(const Json& config) {
  ModelTraits traits;
  add_expert_traits(config, traits);
  traits.has_conv1d =
      has_model_type(config, {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"});
  traits.reshaped_leaves = find_reshaped_leaves(config);
  traits.rearranged_weights = find_rearranged_weights(config);
  traits.loads_only_plain = has_model_type(
      config, {"dinov2", "dinov2_with_registers", "ernie4_5_vl_moe", "hrm_text", "inkling_mm_model",
               "molmo2", "molmo2_text", "molmo3", "molmo3_text", "qianfan_ocr", "unlimited_ocr"});
  return traits;
}

}  // namespace sluice
