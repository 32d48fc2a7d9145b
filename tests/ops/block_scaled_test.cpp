// sm_120's kernels for NVFP4 and MXFP8 inputs, with their instruction emulated. The suites that run
// on every pairing, and EveryTiling, take them too.

#include <gmock/gmock.h>

#include "ops/linear_fixture.hpp"
#include "support/cards.hpp"

namespace sluice::block_scaled_test {
namespace {

using namespace test;
using enum WeightFormat;
using testing::HasSubstr;

class BlockScaledOnGpu : public WithStream {
  void SetUp() override { open(Device::cuda(0)); }

 protected:
  void expect_right(LinearResult product) const {
    const ForcedBlockScaledMma forced(BlockScaledMma::Emulated);
    product.output = run_linear(stream(), false, product, {.output = DType::F32});
    expect_within_bound(product);
  }

  Random random{120};
};

TEST_F(BlockScaledOnGpu, TheCheckThatAPlanMakesPassesEvenDuringACapture) {
  bool agrees = false;
  const TensorView other_work = stream().allocate(DType::F32, {1});
  (void)stream().capture([&] {
    stream().fill(other_work, 0);
    agrees = agrees_with_portable(context(), BlockScaledMma::Emulated);
  });
  EXPECT_TRUE(agrees);
}

TEST_F(BlockScaledOnGpu, DescribeSaysWhichRuns) {
  const WeightSpec weight{NVFP4, 64, 64, DType::E2M1};
  const auto described = [&](BlockScaledMma mma, bool portable) {
    const ForcedBlockScaledMma forced(mma);
    const IndexedSpec grouped{
        .bank = {weight, 2}, .max_groups = 2, .max_group_rows = 1, .portable = portable};
    return std::array{LinearPlan(stream(), {weight, 1, {}, {}, portable}).describe(1),
                      IndexedPlan(stream(), grouped).describe(1)};
  };
  EXPECT_THAT(described(BlockScaledMma::Emulated, false),
              testing::Each(HasSubstr("emulated block-scaled mma")));
  for (const bool portable : {false, true}) {
    EXPECT_THAT(described(portable ? BlockScaledMma::Emulated : BlockScaledMma::None, portable),
                testing::Each(testing::Not(HasSubstr("block-scaled"))));
  }
}

TEST_F(BlockScaledOnGpu, ScalesMayBeSubnormalNegativeNanOrFarApart) {
  for (const WeightFormat format : {NVFP4, MXFP8}) {
    const auto with_any_scales = [&](int64_t rows) {
      MatrixView matrix = random_matrix(random, format, rows, 96);
      matrix.scales = generate_bytes(matrix.scales.shape, [&](int64_t i) {
        if (i == 5) return int64_t{255};
        return format == NVFP4 ? random.between(0, 254) : random.between(95, 150);
      });
      return matrix;
    };
    expect_right({.quantized_input = with_any_scales(37), .weights = {with_any_scales(70)}});
  }
}

TEST(BlockScaled, OnlySm120TakesItAndOnlyForMicroscaledInputs) {
  const auto taken = [](const DeviceProperties& device, WeightFormat format, DType activation) {
    return block_scaled_mma({{format, 64, 64, activation}, 1}, KernelList(device));
  };
  EXPECT_EQ(taken(kBlackwell, NVFP4, DType::E2M1), BlockScaledMma::Native);
  EXPECT_EQ(taken(kBlackwell, MXFP8, DType::E4M3), BlockScaledMma::Native);
  EXPECT_EQ(taken(kBlackwell, NVFP4, DType::E4M3), BlockScaledMma::None);
  EXPECT_EQ(taken(kBlackwell, NVFP4, DType::BF16), BlockScaledMma::None);
  EXPECT_EQ(taken(kHopper, NVFP4, DType::E2M1), BlockScaledMma::None);
}

}  // namespace
}  // namespace sluice::block_scaled_test
