#pragma once

// Choosing and compiling kernels for GPUs that need not be there.

#include <gmock/gmock.h>

#include "jit/builtin.hpp"

namespace sluice::test {

inline const DeviceProperties kAmpere{"A100", 80, 108, 163 << 10, 164 << 10};
inline const DeviceProperties kHopper{"H100", 90, 132, 227 << 10, 228 << 10};
inline const DeviceProperties kBlackwell{"RTX 5090", 120, 170, 99 << 10, 100 << 10};

using OnEveryCard = testing::TestWithParam<DeviceProperties>;

#define SLUICE_ON_EVERY_CARD(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(kAmpere, kHopper, kBlackwell), \
                           [](const auto& info) { return info.param.architecture(); })

/// A warning is most often ptxas running each wgmma alone, which halves the speed. A few registers
/// may spill around a main loop, but no array of sums may be in memory.
inline void expect_clean_builds(const std::vector<BuiltinKernel>& kernels,
                                const DeviceProperties& device) {
  std::vector<Source> sources;
  for (const BuiltinKernel& kernel : kernels) {
    sources.push_back(kernel.source());
    sources.back().options.emplace_back("--ptxas-options=-v");
  }
  const auto binaries = compile_all(Compiler::shared(), sources, device.architecture());
  for (size_t i = 0; i < sources.size(); ++i) {
    EXPECT_FALSE(binaries[i].image.empty());
    EXPECT_THAT(
        binaries[i].log,
        testing::Not(testing::ContainsRegex("warning|C75|([5-9][0-9]|[0-9]{3}) bytes stack")))
        << sources[i].text.substr(sources[i].text.find("constexpr") + 1);
  }
}

}  // namespace sluice::test
