#include "config.hpp"

#include "families.hpp"

namespace decoder {
namespace {

/// Python writes the infinite end of Mamba's time-step limit as a bare word, which is not JSON.
Json parse_object(std::string text) {
  const std::string word = "Infinity";
  for (size_t end = 0; (end = text.find(word, end)) != std::string::npos;) {
    end += word.size();
    if (text.find_first_not_of(" \t\r\n", end) == text.find(']', end))
      text.replace(end - word.size(), word.size(), R"({"__float__": "Infinity"})");
  }
  Json json;
  try {
    if (!text.empty()) json = Json::parse(text);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("config.json: ") + error.what());
  }
  if (!json.is_object()) throw std::runtime_error("config.json: expected a JSON object");
  return json;
}

/// The text model's settings over its family's defaults.
Json settings_of(const Json& file, const Family& family) {
  Json json = family.defaults;
  if (file["model_type"] == family.model_type) {
    json.update(file);
  } else {
    const Json text = at(file, "text_config");
    if (!text.is_object()) refuse("text_config", "the text model's settings", text);
    json.update(text);
    json["model_type"] = family.wrapper_type;
    if (flag(file, "tie_word_embeddings")) json["tie_word_embeddings"] = true;
  }

  // All else that transformers applies to these families, and the decoder does not.
  if (at(json, "hidden_act") != "swish") require_default(json, "hidden_act", "silu");
  require_default(json, "swiglu_alpha", 1.702);
  require_default(file, "transformers_weights", "model.safetensors");
  if (!flag(json, "is_causal", true)) refuse("is_causal", "true", json["is_causal"]);
  if (!at(file, "configuration_files").empty())
    refuse("configuration_files", "none", file["configuration_files"]);
  if (!family.varies_by_layer && !at(json, "per_layer_config").empty())
    refuse("per_layer_config", "none", json["per_layer_config"]);
  return json;
}

}  // namespace

Config parse_config(const std::string& text) {
  const Json file = parse_object(text);
  const Family& family = family_of(at(file, "model_type"));
  const Json json = settings_of(file, family);
  Config config{.hidden = count(json, "hidden_size"),
                .epsilon = static_cast<float>(number(json, "rms_norm_eps", 1e-6)),
                .ties_head = flag(json, "tie_word_embeddings"),
                .query_heads = count(json, "num_attention_heads")};
  config.qkv_bias = config.output_bias = flag(json, "attention_bias");
  const int64_t even_share = config.hidden / config.query_heads;
  const int64_t head_dim = count(json, "head_dim", even_share);
  config.layers.assign(count(json, "num_hidden_layers"),
                       {.kv_heads = count(json, "num_key_value_heads", config.query_heads),
                        .head_dim = head_dim,
                        .value_dim = head_dim});
  family.complete(json, config);
  return config;
}

}  // namespace decoder
