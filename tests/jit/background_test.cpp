// Plans whose kernels are not in the cache, and the switches that show a kernel.

#include <fstream>

#include "jit/fixture.hpp"
#include "runtime/support/fake_driver.hpp"

namespace sluice::test {
namespace {

class BackgroundThreads : public WithCompiler {
 protected:
  BackgroundThreads() { Compiler::set_shared(compiler); }
  ~BackgroundThreads() override { Compiler::set_shared(before_); }

  [[nodiscard]] SelectRowsOperands operands() const {
    return {stream.allocate(DType::BF16, {2}), stream.allocate(DType::I32, {1}),
            stream.allocate(DType::BF16, {1})};
  }

  const FakeDriver driver;
  const Stream stream = driver.context().create_stream();

 private:
  Compiler before_ = Compiler::shared();
};

TEST_F(BackgroundThreads, AFirstCallWaitsForItsKernelEvenInACapture) {
  const SelectRowsPlan plan(stream, {});
  const SelectRowsPlan twin(stream, {DType::F32});
  EXPECT_FALSE(plan.is_ready());
  const SelectRowsOperands given = operands();
  stream.capture([&] { plan.execute(stream, given); }).launch(stream);
  plan.execute(stream, given);
  EXPECT_TRUE(plan.is_ready());
  EXPECT_EQ(compiler.statistics().misses, 1);
  EXPECT_THAT(driver.violations(), testing::IsEmpty());
}

TEST_F(BackgroundThreads, WaitingForKernelsLeavesPlansReady) {
  const AdvancePlan plan(stream, {16});
  wait_for_kernels();
  EXPECT_TRUE(plan.is_ready());
  EXPECT_EQ(entries().size(), 2);
}

TEST_F(BackgroundThreads, WithoutThemTheConstructorWaits) {
  Compiler::set_shared(Compiler({.cache_directory = cache, .background = false}));
  EXPECT_TRUE(SelectRowsPlan(stream, {}).is_ready());
}

using Dump = WithCompiler;

TEST_F(Dump, LeavesSourcePtxAndSassWithLineInfo) {
  folder.write("a disassembler", "#!/bin/sh\necho \"$1\"\n");
  const auto program = folder.path() / "a disassembler";
  permissions(program, std::filesystem::perms::owner_all);
  const auto directory = folder.path() / "$(dump)";
  const Compiler dumping({.cache_directory = cache,
                          .line_info = true,
                          .dump_directory = directory,
                          .nvdisasm = program});
  Source source = storing("4321");
  source.name = "store.cu";
  (void)dumping.compile(source, "sm_80");
  const auto text = [&](const char* name) {
    std::ifstream file(std::filesystem::directory_iterator(directory)->path() / name);
    return std::string(std::istreambuf_iterator<char>(file), {});
  };
  EXPECT_EQ(text("store.cu"), source.text);
  EXPECT_THAT(text("store.ptx"),
              testing::AllOf(testing::HasSubstr("4321"), testing::HasSubstr(".loc\t")));
  EXPECT_THAT(text("store.cubin"), testing::HasSubstr(".debug_line"));
  EXPECT_EQ(text("store.sass"), "--print-code\n");
  EXPECT_THAT(compiler.compile(source, "sm_80").image,
              testing::Not(testing::HasSubstr(".debug_line")));
}

}  // namespace
}  // namespace sluice::test
