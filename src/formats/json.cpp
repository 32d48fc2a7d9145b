#include "formats/json.hpp"

#include <array>
#include <unordered_set>
#include <vector>

#include "formats/mapped_file.hpp"

namespace sluice {
namespace {

constexpr size_t kMaxDepth = 64;

class Walker : public nlohmann::json_sax<Json> {
 public:
  Walker(const std::filesystem::path& file, const JsonVisitor& visit)
      : file_(file), visit_(visit) {}

  bool null() override { return report(nullptr); }
  bool boolean(bool value) override { return report(value); }
  bool number_integer(int64_t value) override { return report(value); }
  bool number_unsigned(uint64_t value) override { return report(value); }
  bool number_float(double value, const std::string& /*text*/) override { return report(value); }
  bool string(std::string& value) override { return report(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return enter(Json::object()); }
  bool start_array(size_t /*size*/) override { return enter(Json::array()); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& key) override {
    if (!seen_.back().insert(key).second) {
      fail_file(file_, "the key '", excerpt(key), "' appears twice");
    }
    keys_.back() = std::move(key);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view cause = error.what();  // Starts with the library's own error id.
    fail_file(file_, "invalid JSON: ", excerpt(cause.substr(cause.find(' ') + 1)));
  }

 private:
  bool report(const Json& value) {
    visit_(keys_, value);
    return true;
  }

  bool enter(const Json& container) {
    if (keys_.size() == kMaxDepth) fail_file(file_, "JSON is nested over ", kMaxDepth, " deep");
    report(container);
    keys_.emplace_back();
    seen_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    seen_.pop_back();
    return true;
  }

  const std::filesystem::path& file_;
  const JsonVisitor& visit_;
  std::vector<std::string> keys_;
  std::vector<std::unordered_set<std::string>> seen_;
};

using Spellings = std::array<std::string_view, 3>;

// The configs of Mamba models hold a bare Infinity. Such words pass through the parser as strings.
constexpr Spellings kBareWords = {"NaN", "Infinity", "-Infinity"};
constexpr Spellings kQuotedWords = {R"("\u0000NaN")", R"("\u0000Infinity")",
                                    R"("\u0000-Infinity")"};

/// Replaces tokens, leaving the insides of strings alone.
std::string respell(std::string_view text, const Spellings& from, const Spellings& to) {
  std::string result;
  while (!text.empty()) {
    const auto* word = std::ranges::find_if(from, [&](auto w) { return text.starts_with(w); });
    if (word != from.end()) {
      result += to[word - from.begin()];
      text.remove_prefix(word->size());
      continue;
    }
    size_t length = 1;
    if (text[0] == '"') {
      while (length < text.size() && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
      length = std::min(length + 1, text.size());
    }
    result += text.substr(0, length);
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace

void walk_json(const std::filesystem::path& file, std::string_view text, const JsonVisitor& visit) {
  Walker walker(file, visit);
  Json::sax_parse(text, &walker);
}

Json parse_json_object(const std::filesystem::path& file, std::string_view text) {
  if (text.size() > kMaxJsonBytes) {
    fail_file(file, "expected at most ", kMaxJsonBytes, " bytes of JSON, got ", text.size());
  }
  const std::string strict = respell(text, kBareWords, kQuotedWords);
  walk_json(file, strict, [&](std::span<const std::string> keys, const Json& value) {
    if (keys.empty() && !value.is_object()) {
      fail_file(file, "expected a JSON object, got ", describe(value));
    }
  });
  return Json::parse(strict);
}

std::string format_json(const Json& value) {
  return respell(value.dump(2), kQuotedWords, kBareWords) + '\n';
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(std::string(key));
  return found == object.end() ? kNull : *found;
}

std::string describe(const Json& value) {
  if (value.is_null()) return "nothing";
  const bool is_shape =
      value.is_array() && value.size() <= 4 &&
      std::ranges::all_of(value, [](const Json& each) { return each.is_number(); });
  if (value.is_structured() && !is_shape) return concat("an ", value.type_name());
  return excerpt(respell(value.dump(), kQuotedWords, kBareWords));
}

}  // namespace sluice
