#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace sluice {

/// A folder that gets all of its files or none. They wait in a hidden subfolder until commit().
class OutputFolder {
 public:
  /// Creates the folder and its parents as needed. Throws InvalidArgument if it holds anything.
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  /// Writes into a file, which is created on first use.
  void write(std::string_view name, int64_t offset, std::string_view bytes);
  void commit();

 private:
  /// Removes paths, last first. As a member it also runs when the constructor throws.
  struct Undo {
    std::filesystem::path staging;
    std::vector<std::filesystem::path> created;
    ~Undo();
  };

  std::filesystem::path path_;
  Undo undo_;
};

}  // namespace sluice
