#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/fail.hpp"
#include "sluice/core/tensor.hpp"

namespace sluice {

/// Throws InvalidFile, naming the file.
template <class... Parts>
[[noreturn]] void fail_file(const std::filesystem::path& path, const Parts&... parts) {
  fail(ErrorCode::InvalidFile, path.string(), ": ", parts...);
}

/// Throws Io, as in "PATH: cannot open: No such file or directory".
[[noreturn]] void fail_io(const std::filesystem::path& path, std::string_view action, int error);

/// Text from a file, cut short and made printable, for a message.
std::string excerpt(std::string_view text);

/// A whole file, mapped read-only. It holds no descriptor, so there may be any number of them.
class MappedFile {
 public:
  /// Refuses an empty file and a Git LFS pointer, which is what an unfinished download leaves.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return {mapping_.get(), size_}; }

  /// Keeps the mapping alive, and takes the pages of `range` out of memory when it is destroyed.
  [[nodiscard]] std::shared_ptr<Owner> lease(std::string_view range) const;

 private:
  std::shared_ptr<char> mapping_;
  size_t size_ = 0;
};

}  // namespace sluice
