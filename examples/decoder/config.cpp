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

/// Long contexts slow the slow pairs down by a factor, leave the fast ones, and blend between.
Rotary rotary_of(const Json& rope, double theta, int64_t head_dim, double max_positions) {
  const Json type = rope.contains("rope_type") ? rope["rope_type"] : at(rope, "type");
  const bool is_scaled = !type.is_null() && type != "default";
  const double factor = is_scaled ? number(rope, "factor") : 1;
  const double trained = number(rope, "original_max_position_embeddings", max_positions);
  const auto pairs = static_cast<double>(head_dim) / 2;
  const auto frequency = [&](double pair) { return std::pow(theta, -pair / pairs); };

  Rotary rotary;
  std::function<double(double)> slowed_share = [](double) { return 1; };
  if (type == "llama3") {
    const double few = number(rope, "low_freq_factor");
    const double many = number(rope, "high_freq_factor");
    slowed_share = [=](double pair) {
      return (many - trained * frequency(pair) / kTurn) / std::max(many - few, 1e-9);
    };
  } else if (type == "yarn") {
    const auto pair_that_turns = [&](double times) {
      return pairs * std::log(trained / (times * kTurn)) / std::log(theta);
    };
    double first = std::max(pair_that_turns(number(rope, "beta_fast", 32)), 0.0);
    double last = std::min(pair_that_turns(number(rope, "beta_slow", 1)), 2 * pairs - 1);
    if (at(rope, "truncate") != false) {
      first = std::floor(first);
      last = std::ceil(last);
    }
    slowed_share = [=](double pair) { return (pair - first) / std::max(last - first, 1e-3); };
    if (!at(rope, "mscale_all_dim").is_null()) refuse("mscale_all_dim", "none", rope);
    rotary.amplitude = number(rope, "attention_factor", 1 + std::log(std::max(factor, 1.0)) / 10);
  } else if (is_scaled && type != "linear") {
    refuse("rope_type", "default, linear, llama3 or yarn", type);
  }
  for (int pair = 0; pair < head_dim / 2; ++pair) {
    const double share = std::clamp(slowed_share(pair), 0.0, 1.0);
    rotary.frequencies.push_back(frequency(pair) * std::lerp(1, 1 / factor, share));
  }
  return rotary;
}

/// Older files name no layer's type, and each family has a rule of its own.
int64_t window_of(const Json& json, const Json& family, int64_t layer) {
  bool slides = false;
  if (const Json types = at(json, "layer_types"); types.is_array() && family != "llama") {
    const Json type = layer < std::ssize(types) ? types[layer] : Json();
    slides = type == "sliding_attention";
    if (!slides && type != "full_attention")
      refuse("layer_types", "full or sliding attention", type);
  } else if (family == "gpt_oss") {
    slides = layer % 2 == 0;
  } else if (family != "llama" && at(json, "use_sliding_window") == true) {
    slides = !at(json, "sliding_window").is_null() &&
             (family == "qwen3_moe" || layer >= json.value("max_window_layers", 28));
  }
  return slides ? count(json, "sliding_window", {}, 1 << 30) : 0;
}

}  // namespace

Config parse_config(const std::string& text) {
  Json json;
  try {
    if (!text.empty()) json = Json::parse(text);
  } catch (const Json::exception& error) {
    throw std::runtime_error(std::string("config.json: ") + error.what());
  }
  if (!json.is_object()) throw std::runtime_error("config.json: expected a JSON object");
  const Json family = at(json, "model_type");
  const bool is_gpt_oss = family == "gpt_oss";
  if (family != "llama" && family != "qwen3" && family != "qwen3_moe" && !is_gpt_oss) {
    refuse("model_type", "llama, qwen3, qwen3_moe or gpt_oss", family);
  }
  const auto require_default = [](const Json& object, const char* key, const Json& only) {
    const Json value = at(object, key);
    if (!value.is_null() && value != only) refuse(key, only.dump(), value);
  };
  require_default(json, "hidden_act", "silu");
  require_default(json, "swiglu_alpha", 1.702);

  Config config{.hidden = count(json, "hidden_size"),
                .query_heads = count(json, "num_attention_heads")};
  config.kv_heads = count(json, "num_key_value_heads", config.query_heads);
  const int64_t even_share = config.hidden / config.query_heads;
  config.head_dim =
      count(json, "head_dim", is_gpt_oss ? 64 : (family == "qwen3" ? 128 : even_share));
  config.epsilon = static_cast<float>(number(json, "rms_norm_eps", is_gpt_oss ? 1e-5 : 1e-6));
  config.ties_head = at(json, "tie_word_embeddings") == true;
  for (int64_t layer = 0; layer < count(json, "num_hidden_layers"); ++layer) {
    config.windows.push_back(window_of(json, family, layer));
  }

  // transformers 5 moved rope_scaling and rope_theta into rope_parameters.
  const Json rope = at(json, at(json, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  if (is_gpt_oss && rope.is_null()) refuse("rope_parameters", "gpt-oss's YaRN settings", rope);
  for (const Json& object : {json, rope}) require_default(object, "partial_rotary_factor", 1);
  const double theta =
      number(rope, "rope_theta", number(json, "rope_theta", is_gpt_oss ? 15e4 : 1e4));
  config.rotary =
      rotary_of(rope, theta, config.head_dim, number(json, "max_position_embeddings", 2048));

  config.top_k = count(json, "num_experts_per_tok", is_gpt_oss ? 4 : 8);
  config.renormalize = at(json, "norm_topk_prob") == true;
  if (is_gpt_oss) {
    config.scoring = sluice::Scoring::TopKThenSoftmax;
    config.expert_gate = {sluice::GateFunction::ClampedSwiGLU,
                          static_cast<float>(number(json, "swiglu_limit", 7))};
    config.stacked_gating = sluice::Gating::Interleaved;
  }
  return config;
}

}  // namespace decoder
