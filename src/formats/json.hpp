#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>

namespace sluice {

using Json = nlohmann::json;

/// The limit of safetensors on a header, which serves for configs and indexes too.
constexpr size_t kMaxJsonBytes = 100'000'000;

/// Takes each value with the keys that lead to it; an array adds an empty key. An array or object
/// comes empty, before its contents.
using JsonVisitor = std::function<void(std::span<const std::string> keys, const Json& value)>;

/// Streams over JSON without building a tree. Throws InvalidFile, naming `file`, on bad syntax, a
/// repeated key or deep nesting.
void walk_json(const std::filesystem::path& file, std::string_view text, const JsonVisitor& visit);

/// Parses an object as Python writes it, which includes bare NaN and Infinity.
Json parse_json_object(const std::filesystem::path& file, std::string_view text);

/// The inverse of parse_json_object, indented.
std::string format_json(const Json& value);

/// The member `key`, or null if `object` lacks it or is no object.
const Json& member(const Json& object, std::string_view key);

/// A value as short text, for a message.
std::string describe(const Json& value);

}  // namespace sluice
