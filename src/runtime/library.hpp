#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "sluice/core/error.hpp"

namespace sluice {

/// A shared library of NVIDIA's, loaded for the life of the process.
class Library {
 public:
  /// The files of that name in $SLUICE_CUDA_LIBRARY_DIR, the added folders, $LD_LIBRARY_PATH and
  /// the CUDA that Sluice was built with.
  static std::vector<std::filesystem::path> candidates(const std::string& soname);

  /// Tries those, then the loader's own search; an absolute path names the one file to try. Throws
  /// `missing`, with `advice` in the message.
  Library(const std::string& soname, ErrorCode missing, const std::string& advice);

  /// An address that converts to any pointer to a function.
  struct Symbol {
    template <class Signature>
    operator Signature*() const {
      return reinterpret_cast<Signature*>(address);
    }
    void* address;
  };
  /// Throws `missing` if the library lacks it.
  Symbol operator[](const char* symbol) const;

  /// The file that was loaded.
  [[nodiscard]] std::filesystem::path path() const;

 private:
  void* handle_ = nullptr;
  ErrorCode missing_;
  std::string advice_;
};

/// $SLUICE_CUDA_INCLUDE_DIR, then the added folders.
std::vector<std::filesystem::path> chosen_include_directories();

}  // namespace sluice
