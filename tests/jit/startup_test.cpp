// What a new process does with its environment, and with a cache that was filled elsewhere.

#include <dlfcn.h>

#include "jit/fixture.hpp"
#include "runtime/support/fake_driver.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;

class Startup : public WithCompiler {
 protected:
  /// The new process runs the test from its start, so what comes before must not use NVRTC there.
  template <class Body>
  static void expect_in_new_process(Body body, const std::string& message) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto report = [&] {
      try {
        body();
      } catch (const Error& error) {
        std::cerr << name(error.code()) << ": " << error.what();
      }
    };
    EXPECT_EXIT((report(), std::exit(0)), testing::ExitedWithCode(0), message);
  }

  void TearDown() override { unsetenv(kShared); }

  /// How the first process tells the new one where the cache is.
  static constexpr const char* kShared = "SLUICE_TEST_CACHE";
};

TEST_F(Startup, ABrokenNvrtcIsNoCompiler) {
  const auto compile = [&] {
    const TempFolder libraries;
    libraries.write("libnvrtc.so.13", "not a library");
    unsetenv("SLUICE_CUDA_LIBRARY_DIR");
    add_library_directory(libraries.path());
    (void)ptx(storing("1"));
  };
  expect_in_new_process(compile, "NoCompiler: .*nvidia-cuda-nvrtc");
}

TEST_F(Startup, TheEnvironmentSetsTheCache) {
  const auto configure = [] {
    setenv("SLUICE_CACHE_DIR", "/chosen", 1);
    std::cerr << Compiler::shared().cache_directory().string();
    setenv("SLUICE_CACHE_MAX_BYTES", "1G", 1);
    Compiler();
  };
  expect_in_new_process(configure, "/chosen.*InvalidArgument: SLUICE_CACHE_MAX_BYTES.*'1G'");
}

TEST_F(Startup, APrecompiledPlanNeitherCompilesNorLoadsNvrtc) {
  const LinearSpec spec{.weight = {.n = 64, .k = 64}, .max_rows = 1};
  if (std::getenv(kShared) == nullptr) {
    const Compiler before = Compiler::shared();
    Compiler::set_shared(compiler);
    LinearPlan::precompile(spec, FakeDriver().context().properties());
    Compiler::set_shared(before);
    fs::rename(cache, folder.path() / "shipped");
    setenv(kShared, (folder.path() / "shipped").c_str(), 1);
  }
  const auto start = [&] {
    Compiler::set_shared(Compiler({.cache_directory = std::getenv(kShared)}));
    const FakeDriver driver;
    const Stream stream = driver.context().create_stream();
    const LinearPlan plan(stream, spec);
    pack(stream, {.format = WeightFormat::NVFP4,
                  .codes = host_tensor(DType::U8, {64, 32}),
                  .scales = host_tensor(DType::E4M3, {64, 4})});
    const bool loaded = dlopen("libnvrtc.so.13", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    const CacheStatistics statistics = Compiler::shared().statistics();
    std::cerr << statistics.hits << " hits, " << statistics.misses << " misses, loaded " << loaded;
  };
  expect_in_new_process(start, "[1-9] hits, 0 misses, loaded 0");
}

}  // namespace
}  // namespace sluice::test
