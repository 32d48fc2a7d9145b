#include "config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <optional>

namespace decoder {
namespace {

using Json = nlohmann::json;
constexpr double kTurn = 2 * std::numbers::pi;

[[noreturn]] void refuse(const std::string& key, const std::string& expected, const Json& got) {
  throw std::runtime_error("config.json: " + key + ": expected " + expected + ", got " +
                           got.dump());
}

/// A missing key counts as null.
Json at(const Json& object, const char* key) { return object.contains(key) ? object[key] : Json(); }

double number(const Json& object, const char* key, std::optional<double> fallback = {}) {
  const Json value = at(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value <= 0) refuse(key, "a positive number", value);
  return value;
}

int64_t count(const Json& object, const char* key, std::optional<double> fallback = {},
              int64_t most = 1 << 16) {
  const double value = number(object, key, fallback);
  if (value != std::floor(value) || value < 1 || value > static_cast<double>(most)) {
    refuse(key, "a whole number from 1 to " + std::to_string(most), value);
  }
  return static_cast<int64_t>(value);
}

bool flag(const Json& object, const char* key, bool fallback = false) {
  if (!object.contains(key)) return fallback;
  const Json& value = object[key];
  if (!value.is_boolean() && !value.is_null()) refuse(key, "true or false", value);
  return value == true;
}

void require_default(const Json& object, const char* key, const Json& only) {
  const Json value = at(object, key);
  if (!value.is_null() && value != only) refuse(key, only.dump(), value);
}

/// What transformers takes for the settings that a family's config leaves out.
Json defaults_of(const Json& family) {
  if (family == "llama") return {{"max_position_embeddings", 2048}};
  Json qwen = {{"max_position_embeddings", 32768}, {"sliding_window", 4096}};
  if (family == "qwen3") {
    qwen.update({{"head_dim", 128}, {"max_window_layers", 28}});
    return qwen;
  }
  if (family == "qwen3_moe") {
    qwen.update({{"num_key_value_heads", 4}, {"num_experts_per_tok", 8}});
    return qwen;
  }
  if (family != "gpt_oss") refuse("model_type", "llama, qwen3, qwen3_moe or gpt_oss", family);
  return {{"max_position_embeddings", 131072},
          {"sliding_window", 128},
          {"head_dim", 64},
          {"num_key_value_heads", 8},
          {"num_experts_per_tok", 4},
          {"attention_bias", true},
          {"rms_norm_eps", 1e-5},
          {"rope_theta", 15e4}};
}

/// The rotary settings in one object, wherever a release of transformers keeps them.
Json rope_of(const Json& json) {
  // transformers 5 moved rope_scaling and rope_theta into rope_parameters.
  const char* key = at(json, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  Json rope = at(json, key);
  if (rope.is_null()) {
    if (json["model_type"] == "gpt_oss") refuse(key, "gpt-oss's YaRN settings", rope);
    rope = Json::object();
  }
  if (!rope.is_object() || std::ranges::any_of(rope, &Json::is_object)) {
    refuse(key, "one object of settings for all layers", rope);
  }
  for (const Json& object : {json, rope}) require_default(object, "partial_rotary_factor", 1);
  rope["rope_theta"] = number(rope, "rope_theta", number(json, "rope_theta", 1e4));
  rope["max_position_embeddings"] = number(json, "max_position_embeddings");
  // Unlike the others, this one counts for more at the top level.
  const char* trained = "original_max_position_embeddings";
  rope[trained] = number(json, trained, number(rope, trained, rope["max_position_embeddings"]));
  return rope;
}

double yarn_amplitude(const Json& rope, double factor) {
  const auto growth = [&](double rate) { return 1 + rate * std::log(std::max(factor, 1.0)) / 10; };
  const auto is_given = [&](const char* key) {
    return !at(rope, key).is_null() && at(rope, key) != 0;
  };
  const bool is_ratio = is_given("mscale") && is_given("mscale_all_dim");
  return number(rope, "attention_factor",
                is_ratio ? growth(number(rope, "mscale")) / growth(number(rope, "mscale_all_dim"))
                         : growth(1));
}

/// Long contexts slow the slow pairs down by a factor, leave the fast ones, and blend between.
Rotary rotary_of(const Json& rope, int64_t head_dim) {
  const Json type = rope.contains("rope_type") ? rope["rope_type"] : at(rope, "type");
  const double theta = rope["rope_theta"];
  const double trained = rope["original_max_position_embeddings"];
  const auto pairs = static_cast<double>(head_dim) / 2;
  const auto frequency = [&](double pair) { return std::pow(theta, -pair / pairs); };

  Rotary rotary;
  double factor = 1;
  std::function<double(double)> slowed_share = [](double) { return 1; };
  if (type == "linear") {
    factor = number(rope, "factor");
  } else if (type == "llama3") {
    factor = number(rope, "factor");
    const double few = number(rope, "low_freq_factor");
    const double many = number(rope, "high_freq_factor");
    if (many < few) refuse("high_freq_factor", "at least low_freq_factor", many);
    slowed_share = [=](double pair) {
      return (many - trained * frequency(pair) / kTurn) / std::max(many - few, 1e-9);
    };
  } else if (type == "yarn") {
    factor = number(rope, "factor", number(rope, "max_position_embeddings") / trained);
    const auto pair_that_turns = [&](double times) {
      return pairs * std::log(trained / (times * kTurn)) / std::log(theta);
    };
    double first = std::max(pair_that_turns(number(rope, "beta_fast", 32)), 0.0);
    double last = std::min(pair_that_turns(number(rope, "beta_slow", 1)), 2 * pairs - 1);
    if (flag(rope, "truncate", true)) {
      first = std::floor(first);
      last = std::ceil(last);
    }
    const double span = last == first ? 1e-3 : last - first;
    slowed_share = [=](double pair) { return (pair - first) / span; };
    rotary.amplitude = yarn_amplitude(rope, factor);
  } else if (!type.is_null() && type != "default") {
    refuse("rope_type", "default, linear, llama3 or yarn", type);
  }
  for (int pair = 0; pair < head_dim / 2; ++pair) {
    const double share = std::clamp(slowed_share(pair), 0.0, 1.0);
    rotary.frequencies.push_back(frequency(pair) * std::lerp(1, 1 / factor, share));
  }
  return rotary;
}

/// Each family has a rule of its own. Llama and Qwen3-MoE pay no heed to layer_types.
int64_t window_of(const Json& json, int64_t layer) {
  const Json& family = json["model_type"];
  if (family == "llama") return 0;
  const bool may_slide = family == "gpt_oss" || flag(json, "use_sliding_window");
  bool slides = may_slide && !json["sliding_window"].is_null();
  if (const Json types = at(json, "layer_types"); !types.is_null() && family != "qwen3_moe") {
    const Json type = types.is_array() && layer < std::ssize(types) ? types[layer] : Json();
    slides = type == "sliding_attention";
    if (!slides && type != "full_attention") {
      refuse("layer_types", "full or sliding attention for each layer", types);
    }
    if (slides && !may_slide) refuse("use_sliding_window", "true, as layer_types slide", false);
  } else if (family == "gpt_oss") {
    slides = layer % 2 == 0;
  } else if (family == "qwen3" && slides) {
    const Json& first = json["max_window_layers"];
    if (!first.is_number()) refuse("max_window_layers", "a number", first);
    slides = first <= layer;
  }
  return slides ? count(json, "sliding_window", {}, 1 << 30) : 0;
}

int64_t experts_of(const Json& json, int64_t layer) {
  const Json& family = json["model_type"];
  if (family != "qwen3_moe" && family != "gpt_oss") return 0;
  const char* key = json.contains("num_experts") ? "num_experts" : "num_local_experts";
  if (family == "qwen3_moe") {
    const Json dense = at(json, "mlp_only_layers");
    if (!dense.is_null() && !dense.is_array()) refuse("mlp_only_layers", "a list", dense);
    if (at(json, key) == 0 || std::ranges::count(dense, Json(layer)) > 0 ||
        (layer + 1) % count(json, "decoder_sparse_step", 1) != 0) {
      return 0;
    }
  }
  return count(json, key, 128);
}

/// The file's settings over its family's defaults.
Json settings_of(const std::string& text) {
  Json stated;
  try {
    if (!text.empty()) stated = Json::parse(text);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("config.json: ") + error.what());
  }
  if (!stated.is_object()) throw std::runtime_error("config.json: expected a JSON object");
  Json json = defaults_of(at(stated, "model_type"));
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
  const Json& family = json["model_type"];
  Config config{.hidden = count(json, "hidden_size"),
                .query_heads = count(json, "num_attention_heads")};
  config.kv_heads = count(json, "num_key_value_heads", config.query_heads);
  const int64_t even_share = config.hidden / config.query_heads;
  config.head_dim = count(json, "head_dim", even_share);
  config.epsilon = static_cast<float>(number(json, "rms_norm_eps", 1e-6));
  config.ties_head = flag(json, "tie_word_embeddings");
  config.attention_bias = flag(json, "attention_bias");
  config.mlp_bias = family == "llama" && flag(json, "mlp_bias");
  config.head_norms = family == "qwen3" || family == "qwen3_moe";
  config.rotary = rotary_of(rope_of(json), config.head_dim);
  for (int64_t layer = 0; layer < count(json, "num_hidden_layers"); ++layer) {
    config.windows.push_back(window_of(json, layer));
    config.experts.push_back(experts_of(json, layer));
  }

  if (family == "qwen3_moe") {
    config.top_k = count(json, "num_experts_per_tok");
    config.renormalize = flag(json, "norm_topk_prob");
  } else if (family == "gpt_oss") {
    config.top_k = count(json, "num_experts_per_tok");
    config.mlp_bias = config.sinks = true;
    config.router = "router";
    config.scoring = sluice::Scoring::TopKThenSoftmax;
    config.expert_gate = {sluice::GateFunction::ClampedSwiGLU,
                          static_cast<float>(number(json, "swiglu_limit", 7))};
    config.stacked_gating = sluice::Gating::Interleaved;
  }
  return config;
}

}  // namespace decoder
