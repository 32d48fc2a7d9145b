#pragma once

#include <vector>

#include "formats/json.hpp"
#include "formats/mapped_file.hpp"

namespace sluice {

using SettingNames = std::span<const std::string_view>;

/// Equality in which strings may differ in case.
bool is_same_setting(const Json& value, const Json& other);

/// One object of a quantisation config. It refers to the file's name and to the JSON. Every check
/// throws InvalidFile, naming the file and the way to the setting. A null counts as left out.
class Settings {
 public:
  /// `prefix` leads to the object, as in "dynamic.+:lm_head.".
  Settings(const std::filesystem::path& file, const Json& object, std::string prefix = {});

  [[nodiscard]] const std::filesystem::path& file() const { return *file_; }
  [[nodiscard]] bool is_empty() const { return object_->empty(); }
  [[nodiscard]] const Json& operator[](std::string_view key) const { return member(*object_, key); }
  [[nodiscard]] bool has(std::string_view key) const { return !(*this)[key].is_null(); }
  /// Also where its value is null.
  [[nodiscard]] bool mentions(std::string_view key) const { return object_->contains(key); }

  /// A setting that releases have named differently. All names that are there must agree.
  [[nodiscard]] Json value(std::initializer_list<std::string_view> names,
                           const Json& otherwise = {}) const;
  [[nodiscard]] bool flag(std::string_view key, bool otherwise) const;

  /// The object under `key`; an empty one if it is left out.
  [[nodiscard]] Settings section(std::string_view key) const;
  /// The objects that are the members of this one, but for those that are false.
  [[nodiscard]] std::vector<Settings> sections() const;
  [[nodiscard]] std::vector<std::string> keys() const;

  /// The setting may be left out, but may not contradict `format`.
  void require_one_of(std::string_view key, const std::vector<Json>& allowed,
                      std::string_view format) const;
  /// Refuses every setting that is in none of the lists, unless it is null or empty.
  void require_known(std::initializer_list<SettingNames> lists) const;

  template <class... Parts>
  [[noreturn]] void refuse(std::string_view key, const Parts&... cause) const {
    fail_file(*file_, prefix_, excerpt(key), ": ", cause...);
  }

 private:
  const std::filesystem::path* file_;
  const Json* object_;
  std::string prefix_;
};

}  // namespace sluice
