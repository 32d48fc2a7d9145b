// The small kernels between the GEMMs of a step.

#include "support/contexts.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

class StepKernels : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, StepKernels, testing::Values(80, 90, 120));

TEST_P(StepKernels, EachCompiles) {
  const DeviceProperties device{"a card", GetParam(), 100};
  const RmsNormSpec plain{.k = 4096, .max_rows = 1};
  const RmsNormSpec quantizing{.k = 9000,
                               .max_rows = 1,
                               .dtype = DType::F16,
                               .weight = DType::F32,
                               .format = WeightFormat::FP8};
  EXPECT_NO_THROW(RmsNormPlan::precompile(GetParam() == 80 ? quantizing : plain, device));
  EXPECT_NO_THROW(
      SamplePlan::precompile({1000, GetParam() == 80 ? DType::F32 : DType::BF16}, device));
  EXPECT_NO_THROW(RmsNormPlan::precompile({.k = 5376, .max_rows = 1, .sandwich = true}, device));
  EXPECT_NO_THROW(AdvancePlan::precompile({16}, device));
  EXPECT_NO_THROW(SelectRowsPlan::precompile({}, device));
}

TEST(StepKernel, AnOldCardIsRefused) {
  const DeviceProperties turing{"T4", 75, 40};
  const auto refused = fails_with(ErrorCode::Unsupported, "expected sm_80 or newer");
  EXPECT_THAT([&] { RmsNormPlan::precompile({.k = 64, .max_rows = 1}, turing); }, refused);
  EXPECT_THAT([&] { SamplePlan::precompile({1000}, turing); }, refused);
}

}  // namespace
}  // namespace sluice::test
