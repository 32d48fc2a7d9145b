// Making a plan on the fake driver compiles its kernels, so that a machine with no GPU checks them.

#include <gtest/gtest.h>

#include "runtime/support/fake_driver.hpp"
#include "sluice/sluice.hpp"

namespace sluice::test {
namespace {

using SmallKernels = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(, SmallKernels, testing::Values(80, 90, 120),
                         testing::PrintToStringParamName());

TEST_P(SmallKernels, Compile) {
  const FakeDriver driver(GetParam());
  const Stream stream = driver.context().create_stream();
  EXPECT_NO_THROW(AdvancePlan(stream, {.page_size = 16}));
  EXPECT_NO_THROW(CacheWritePlan(stream, {.query_heads = 4, .kv_heads = 2, .head_dim = 64}));
  EXPECT_NO_THROW(PageCopyPlan(stream, {.page_size = 16, .kv_heads = 2, .head_dim = 64}));
  EXPECT_NO_THROW(RmsNormPlan(stream, {.k = 256, .max_rows = 4}));
  EXPECT_NO_THROW(RmsNormPlan(stream, {.k = 256, .max_rows = 4, .format = WeightFormat::NVFP4}));
  EXPECT_NO_THROW(RoutingPlan(stream, {.experts = 128, .top_k = 8}));
  EXPECT_NO_THROW(SamplePlan(stream, {.vocabulary = 1000}));
  EXPECT_NO_THROW(SelectRowsPlan(stream, {}));
}

}  // namespace
}  // namespace sluice::test
