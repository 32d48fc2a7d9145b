#include "jit/fixture.hpp"
#include "runtime/cuda/module.hpp"

namespace sluice::test {
namespace {

using Compiling = WithCompiler;
using testing::HasSubstr;

TEST_F(Compiling, GivesACubinOrPtx) {
  EXPECT_THAT(compiler.compile(storing("1"), "sm_90a").image, testing::StartsWith("\177ELF"));
  EXPECT_THAT(ptx(storing("1")), HasSubstr(".target sm_80"));
  EXPECT_THAT(Compiler::version(), testing::StartsWith("13."));
}

TEST_F(Compiling, UsesNamedHeadersAndOptions) {
  Source source = storing("kBase + EXTRA", "#include \"sizes/base.h\"");
  source.headers = {{"sizes/base.h", "constexpr int kBase = 12000;"}};
  source.options = {"-DEXTRA=345", "--std=c++17"};
  EXPECT_THAT(ptx(source), HasSubstr("12345"));
}

TEST_F(Compiling, FindsCudasHeadersAndCachesTheResult) {
  const Source source = storing("float(__nv_bfloat16(2.0f)) + float(__nv_fp8_e4m3(1.0f))",
                                "#include <cuda_bf16.h>\n#include <cuda_fp8.h>");
  EXPECT_EQ(ptx(source), ptx(source));
  EXPECT_EQ(compiler.statistics().hits, 1);
}

TEST_F(Compiling, SearchesAnAddedIncludeFolder) {
  add_include_directory(folder.write("added/sluice_added.h", "#define V 4321").parent_path());
  EXPECT_THAT(ptx(storing("V", "#include <sluice_added.h>")), HasSubstr("4321"));
  EXPECT_THAT([&] { add_include_directory(folder.path() / "absent"); },
              fails_with(ErrorCode::InvalidArgument, "expected a folder"));
}

TEST_F(Compiling, KeepsInstantiatedNamesAndWarningsInTheCache) {
  const Source source{.text = "template <class T> __global__ void k(T*) { int unused; }",
                      .instantiations = {"k<int>", "k<float>"}};
  for (const int hits : {0, 1}) {
    const Binary binary = compiler.compile(source, "sm_80");
    EXPECT_EQ(binary.symbols, (std::map<std::string, std::string>{{"k<int>", "_Z1kIiEvPT_"},
                                                                  {"k<float>", "_Z1kIfEvPT_"}}));
    EXPECT_THAT(binary.log, HasSubstr("unused"));
    EXPECT_EQ(compiler.statistics().hits, hits);
  }
}

TEST_F(Compiling, ErrorsCarryTheLogAndAreNotCached) {
  const auto fails = [](const char* text) { return fails_with(ErrorCode::CompileFailed, text); };
  Source source = storing("missing");
  source.name = "mine.cu";
  EXPECT_THAT([&] { (void)ptx(source); }, fails("mine.cu(2): error: identifier \"missing\""));
  EXPECT_THAT([&] { (void)ptx({.options = {"--no-such-option"}}); }, fails("no-such-option"));
  EXPECT_THAT([&] { (void)ptx({.instantiations = {"absent<int>"}}); }, fails("absent"));
  EXPECT_THAT([&] { (void)compiler.compile({}, "sm_1"); }, fails("architecture"));
  EXPECT_EQ(compiler.statistics().size_bytes, 0);
}

TEST_F(Compiling, RefusesWhatIsNotTextOrAnArchitecture) {
  EXPECT_THAT([&] { (void)ptx({.text = std::string("a\0b", 3)}); },
              fails_with(ErrorCode::InvalidArgument, "text: expected text, got a NUL at byte 1"));
  EXPECT_THAT([&] { (void)compiler.compile({}, "hopper"); },
              fails_with(ErrorCode::InvalidArgument, "'hopper'"));
}

TEST_F(Compiling, ABinaryThatIsCutShortNeverReachesTheDriver) {
  const std::string cubin = compiler.compile(storing("1"), "sm_90a").image;
  const std::string fatbin("\x50\xED\x55\xBA\1\0\x10\0\4\0\0\0\0\0\0\0data", 20);
  for (const std::string& image : {cubin, fatbin}) {
    cuda::require_whole_image(image);
    for (size_t size = 0; size < image.size(); size += 1 + size / 16) {
      EXPECT_THAT([&] { cuda::require_whole_image(image.substr(0, size)); },
                  fails_with(ErrorCode::InvalidFile, "binary: expected"));
    }
  }
  EXPECT_EQ(Binary::read(folder.write("a.cubin", cubin)).image, cubin);
  EXPECT_THAT([&] { Binary::read(folder.path() / "absent"); }, fails_with(ErrorCode::Io, "absent"));
}

}  // namespace
}  // namespace sluice::test
