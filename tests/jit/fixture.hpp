#pragma once

#include <vector>

#include "sluice/sluice.hpp"
#include "support/expect_error.hpp"
#include "support/temp_folder.hpp"

namespace sluice::test {

/// A compiler with a cache of its own.
class WithCompiler : public testing::Test {
 protected:
  /// A kernel that stores an expression, which shows in its PTX.
  static Source storing(const std::string& value, const std::string& preamble = "") {
    return {.text = preamble + "\nextern \"C\" __global__ void store(int* out) { *out = " + value +
                    "; }"};
  }

  [[nodiscard]] std::string ptx(const Source& source) const {
    return compiler.compile(source, "compute_80").image;
  }

  [[nodiscard]] std::vector<std::filesystem::path> entries() const {
    return {std::filesystem::directory_iterator(cache), {}};
  }

  const TempFolder folder;
  const std::filesystem::path cache = folder.path() / "cache";
  const Compiler compiler{{.cache_directory = cache}};
};

}  // namespace sluice::test
