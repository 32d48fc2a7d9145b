#include "rotary.hpp"

#include <algorithm>
#include <numbers>

namespace decoder {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kShare = "partial_rotary_factor";

/// The rotary settings in one object, wherever a release of transformers keeps them.
Json rope_of(const Json& json) {
  // transformers 5 moved rope_scaling and rope_theta into rope_parameters.
  const char* key = at(json, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  Json rope = at(json, key);
  if (rope.is_null()) rope = Json::object();
  if (!rope.is_object() || std::ranges::any_of(rope, &Json::is_object)) {
    refuse(key, "one object of settings for all layers", rope);
  }
  rope[kShare] = number(rope, kShare, number(json, kShare, 1));
  rope["rope_theta"] = number(rope, "rope_theta", number(json, "rope_theta", 1e4));
  rope["max_position_embeddings"] = number(json, "max_position_embeddings");
  // Unlike the others, this one counts for more at the top level.
  const char* trained = "original_max_position_embeddings";
  rope[trained] = number(json, trained, number(rope, trained, rope["max_position_embeddings"]));
  return rope;
}

Json type_of(const Json& rope) {
  return rope.contains("rope_type") ? rope["rope_type"] : at(rope, "type");
}

double yarn_growth(double rate, double factor) {
  return 1 + rate * std::log(std::max(factor, 1.0)) / 10;
}

double yarn_amplitude(const Json& rope, double factor) {
  const auto growth = [&](double rate) { return yarn_growth(rate, factor); };
  const auto is_given = [&](const char* key) {
    return !at(rope, key).is_null() && at(rope, key) != 0;
  };
  const bool is_ratio = is_given("mscale") && is_given("mscale_all_dim");
  return number(rope, "attention_factor",
                is_ratio ? growth(number(rope, "mscale")) / growth(number(rope, "mscale_all_dim"))
                         : growth(1));
}

/// Long contexts slow the slow pairs down by a factor, leave the fast ones, and blend between.
Rotary rotary_of(const Json& rope, int64_t rotary_dim) {
  const Json type = type_of(rope);
  const double theta = rope["rope_theta"];
  const double trained = number(rope, "original_max_position_embeddings", 1);
  const auto pairs = static_cast<double>(rotary_dim) / 2;
  const auto frequency = [&](double pair) { return std::pow(theta, -pair / pairs); };

  Rotary rotary;
  double factor = 1;
  std::function<double(double)> slowed_share = [](double) { return 1; };
  if (type == "linear") {
    factor = number(rope, "factor");
  } else if (type == "proportional") {
    factor = number(rope, "factor", 1);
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
    refuse("rope_type", "default, linear, proportional, llama3 or yarn", type);
  }
  for (int pair = 0; pair < rotary_dim / 2; ++pair) {
    const double share = std::clamp(slowed_share(pair), 0.0, 1.0);
    rotary.frequencies.push_back(frequency(pair) * std::lerp(1, 1 / factor, share));
  }
  return rotary;
}

/// The leading values of a head that are rotated.
int64_t rotated_part(int64_t head_dim, double share) {
  const auto rotary_dim =
      static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 2.0));
  if (rotary_dim < 2 || rotary_dim > head_dim || rotary_dim % 2 != 0) {
    refuse(kShare, "a share that is an even part of head_dim", share);
  }
  return rotary_dim;
}

}  // namespace

Rotary shared_rotary(const Json& json, int64_t head_dim) {
  const Json rope = rope_of(json);
  Rotary rotary = rotary_of(rope, head_dim);
  if (type_of(rope) == "proportional") {  // All values are paired, but the slow pairs stand still.
    const int64_t turning = rotated_part(head_dim, rope[kShare]) / 2;
    std::fill(rotary.frequencies.begin() + turning, rotary.frequencies.end(), 0);
  } else {
    for (const Json& object : {json, rope}) require_default(object, kShare, 1);
  }
  return rotary;
}

Rotary partial_rotary(const Json& json, int64_t head_dim) {
  const Json rope = rope_of(json);
  if (type_of(rope) == "proportional") return shared_rotary(json, head_dim);
  return rotary_of(rope, rotated_part(head_dim, rope[kShare]));
}

double latent_logit_growth(const Json& json) {
  const Json rope = rope_of(json);
  const Json type = type_of(rope), rate = at(rope, "mscale_all_dim");
  if (type.is_null() || type == "default" || rate.is_null() || rate == 0) return 1;
  return std::pow(yarn_growth(number(rope, "mscale_all_dim"), number(rope, "factor")), 2);
}

Rotary rotary_of_layer_type(const Json& json, const char* type, int64_t head_dim,
                            double default_share) {
  if (!at(json, "rope_scaling").empty()) refuse("rope_scaling", "none", json["rope_scaling"]);
  const Json all = at(json, "rope_parameters");
  const Json rope = at(all, type);
  if (!rope.is_object()) refuse("rope_parameters", std::string("settings for ") + type, all);
  for (const char* key : {"rope_type", "type"}) require_default(rope, key, "default");
  const double share = number(rope, kShare, default_share);
  require_default(json, kShare, share);
  return rotary_of({{"rope_theta", number(rope, "rope_theta")}}, rotated_part(head_dim, share));
}

}  // namespace decoder
