#include "formats/settings.hpp"

#include <algorithm>
#include <cctype>

namespace sluice {

bool is_same_setting(const Json& value, const Json& other) {
  if (!value.is_string() || !other.is_string()) return value == other;
  return std::ranges::equal(
      value.get_ref<const std::string&>(), other.get_ref<const std::string&>(),
      [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

Settings::Settings(const std::filesystem::path& file, const Json& object, std::string prefix)
    : file_(&file), object_(&object), prefix_(std::move(prefix)) {}

Json Settings::value(std::initializer_list<std::string_view> names, const Json& otherwise) const {
  std::string_view first;
  for (const std::string_view name : names) {
    if (!has(name)) continue;
    if (first.empty()) first = name;
    if (!is_same_setting((*this)[name], (*this)[first])) {
      refuse(name, "expected ", describe((*this)[first]), " as in ", first, ", got ",
             describe((*this)[name]));
    }
  }
  return first.empty() ? otherwise : (*this)[first];
}

bool Settings::flag(std::string_view key, bool otherwise) const {
  const Json& found = (*this)[key];
  if (found.is_null()) return otherwise;
  if (found.is_boolean()) return found;
  if (found == 0) return false;
  if (found != 1) refuse(key, "expected true or false, got ", describe(found));
  return true;
}

Settings Settings::section(std::string_view key) const {
  const Json& found = (*this)[key];
  if (!found.is_object() && !found.empty()) {
    refuse(key, "expected an object, got ", describe(found));
  }
  return {*file_, found, concat(prefix_, excerpt(key), ".")};
}

std::vector<Settings> Settings::sections() const {
  std::vector<Settings> found;
  for (const std::string& key : keys()) {
    if ((*this)[key] != false) found.push_back(section(key));
  }
  return found;
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> found;
  for (const auto& item : object_->items()) found.push_back(item.key());
  return found;
}

void Settings::require_one_of(std::string_view key, const std::vector<Json>& allowed,
                              std::string_view format) const {
  const Json& found = (*this)[key];
  const auto is_found = [&](const Json& each) { return is_same_setting(found, each); };
  if (found.is_null() || std::ranges::any_of(allowed, is_found)) return;
  std::string expected;
  for (const Json& each : allowed) expected += concat(expected.empty() ? "" : " or ", each.dump());
  refuse(key, "expected ", expected, " for ", format, ", got ", describe(found));
}

void Settings::require_known(std::initializer_list<SettingNames> lists) const {
  constexpr int kMostNamed = 8;
  std::string unknown;
  int count = 0;
  for (const std::string& key : keys()) {
    const auto lists_key = [&](SettingNames list) { return std::ranges::count(list, key) > 0; };
    if ((*this)[key].empty() || std::ranges::any_of(lists, lists_key)) continue;
    unknown += concat(count > 0 ? ", " : "", prefix_, excerpt(key), " = ", describe((*this)[key]));
    if (++count == kMostNamed) break;
  }
  if (count > 0) {
    fail_file(*file_, "expected only settings that Sluice applies or knows to leave the weights ",
              "as they are, got ", unknown);
  }
}

}  // namespace sluice
