#include "config.hpp"

#include "families.hpp"

namespace decoder {
namespace {

/// The file's settings over its family's defaults.
Json settings_of(const std::string& text) {
  Json stated;
  try {
    if (!text.empty()) stated = Json::parse(text);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("config.json: ") + error.what());
  }
  if (!stated.is_object()) throw std::runtime_error("config.json: expected a JSON object");
  Json json = family_of(at(stated, "model_type")).defaults;
  json.update(stated);

  // All else that transformers applies to these families, and the decoder does not.
  if (at(json, "hidden_act") != "swish") require_default(json, "hidden_act", "silu");
  require_default(json, "swiglu_alpha", 1.702);
  require_default(json, "transformers_weights", "model.safetensors");
  if (!flag(json, "is_causal", true)) refuse("is_causal", "true", json["is_causal"]);
  for (const char* key : {"per_layer_config", "configuration_files"}) {
    if (!at(json, key).empty()) refuse(key, "none", json[key]);
  }
  return json;
}

}  // namespace

Config parse_config(const std::string& text) {
  const Json json = settings_of(text);
  Config config{.hidden = count(json, "hidden_size"),
                .query_heads = count(json, "num_attention_heads")};
  const int64_t even_share = config.hidden / config.query_heads;
  config.head_dim = config.value_dim = count(json, "head_dim", even_share);
  config.epsilon = static_cast<float>(number(json, "rms_norm_eps", 1e-6));
  config.ties_head = flag(json, "tie_word_embeddings");
  config.qkv_bias = config.output_bias = flag(json, "attention_bias");
  config.layers.assign(count(json, "num_hidden_layers"),
                       {.kv_heads = count(json, "num_key_value_heads", config.query_heads)});
  family_of(json["model_type"]).complete(json, config);
  return config;
}

}  // namespace decoder
