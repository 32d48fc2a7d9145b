#pragma once

// Reads config.json's values, and refuses a bad one by its key.

#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

namespace decoder {

using Json = nlohmann::json;

[[noreturn]] inline void refuse(const std::string& key, const std::string& expected,
                                const Json& got) {
  throw std::runtime_error("config.json: " + key + ": expected " + expected + ", got " +
                           got.dump());
}

/// A missing key counts as null.
inline Json at(const Json& object, const char* key) {
  return object.contains(key) ? object[key] : Json();
}

inline double number(const Json& object, const char* key, std::optional<double> fallback = {}) {
  const Json value = at(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value <= 0) refuse(key, "a positive number", value);
  return value;
}

inline int64_t count(const Json& object, const char* key, std::optional<double> fallback = {},
                     int64_t most = 1 << 16) {
  const double value = number(object, key, fallback);
  if (value != std::floor(value) || value < 1 || value > static_cast<double>(most)) {
    refuse(key, "a whole number from 1 to " + std::to_string(most), value);
  }
  return static_cast<int64_t>(value);
}

/// The same, or 0.
inline int64_t whole_number(const Json& json, const char* key, int64_t fallback) {
  const Json value = at(json, key);
  return value == 0 || (value.is_null() && fallback == 0) ? 0 : count(json, key, fallback);
}

inline int64_t sliding_window(const Json& json) {
  return count(json, "sliding_window", {}, 1 << 30);
}

/// Whether a list gives a layer the second of two kinds. Nothing if there is no such list.
inline std::optional<bool> is_listed_as(const Json& json, const char* key, size_t layer,
                                        const std::string& first, const std::string& second) {
  const Json kinds = at(json, key);
  if (kinds.is_null()) return {};
  const Json kind = kinds.is_array() && layer < kinds.size() ? kinds[layer] : Json();
  if (kind != first && kind != second)
    refuse(key, first + " or " + second + " for each layer", kinds);
  return kind == second;
}

inline std::optional<bool> is_listed_as_sliding(const Json& json, size_t layer) {
  return is_listed_as(json, "layer_types", layer, "full_attention", "sliding_attention");
}

inline bool flag(const Json& object, const char* key, bool fallback = false) {
  if (!object.contains(key)) return fallback;
  const Json& value = object[key];
  if (!value.is_boolean() && !value.is_null()) refuse(key, "true or false", value);
  return value == true;
}

inline void require_default(const Json& object, const char* key, const Json& only) {
  const Json value = at(object, key);
  if (!value.is_null() && value != only) refuse(key, only.dump(), value);
}

inline Json with(Json settings, const Json& changes) {
  settings.update(changes);
  return settings;
}

}  // namespace decoder
