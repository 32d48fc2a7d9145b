#pragma once

#include <filesystem>
#include <string>

#include "sluice/core/error.hpp"

namespace sluice {

/// A shared library of NVIDIA's, loaded for the life of the process.
class Library {
 public:
  /// Looks in $SLUICE_CUDA_LIBRARY_DIR, on the loader's path, then beside the headers that Sluice
  /// was built with. Throws `missing`, with `advice` in the message.
  Library(const std::string& soname, ErrorCode missing, const std::string& advice);

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

  /// The file that was loaded.
  [[nodiscard]] std::filesystem::path path() const;

 private:
  [[nodiscard]] void* find(const char* symbol) const;

  void* handle_ = nullptr;
  ErrorCode missing_;
  std::string advice_;
};

}  // namespace sluice
