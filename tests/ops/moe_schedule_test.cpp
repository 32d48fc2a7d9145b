// Choosing and compiling the kernels of grouped GEMMs, which needs no GPU.

#include "ops/linear_fixture.hpp"
#include "ops/moe/schedule.hpp"
#include "support/cards.hpp"

namespace sluice::test {
namespace {

MoeSpec layer_of(Pairing pairing, int64_t experts, int64_t hidden, int64_t inner, int64_t top_k,
                 int64_t max_tokens) {
  const int64_t group = pairing.format == WeightFormat::INT4 ? 32 : 0;
  return {
      .gate_up = {{pairing.format, 2 * inner, hidden, pairing.activation, Gating::Halves, group},
                  experts},
      .down = {{pairing.format, hidden, inner, pairing.activation, Gating::None, group}, experts},
      .top_k = top_k,
      .max_tokens = max_tokens};
}

TEST(MoeSchedule, CoversEveryTokenCountWithinTheDevicesLimits) {
  Random random(1);
  for (const Pairing pairing : all_pairings()) {
    if (pairing.activation == DType::F32) continue;
    DeviceProperties device = random.pick({kAmpere, kHopper, kHopper, kBlackwell});
    device.multiprocessors = random.pick({device.multiprocessors, 1, 114});
    const auto extent = [&](int bits) {
      return random.between(1, int64_t{1} << random.between(0, bits));
    };
    const MoeSpec spec =
        layer_of(pairing, extent(10), 32 * extent(9), 32 * extent(9), extent(5), extent(14));
    const MoeSchedule schedule(spec, device);
    EXPECT_EQ(schedule.ranges.back().most_tokens, spec.max_tokens);
    EXPECT_EQ(schedule.gemms.size(), 2 * schedule.ranges.size());
    for (const BankGemm& product : schedule.gemms) {
      EXPECT_LE(product.tiling().threads(), 1024);
      EXPECT_LE(product.tiling().shared_bytes(), device.shared_bytes_per_block);
      EXPECT_EQ(product.tiling().engine == device::Engine::Portable,
                device.compute_capability != 90);
    }
  }
}

TEST(MoeSchedule, StreamsOneTokenAndGivesManyToWgmma) {
  const MoeSchedule schedule(layer_of({WeightFormat::NVFP4, DType::BF16}, 256, 7168, 256, 8, 4096),
                             kHopper);
  EXPECT_EQ(schedule.gemms.front().tiling().engine, device::Engine::Streaming);
  EXPECT_EQ(schedule.gemms.back().tiling().engine, device::Engine::Warpgroup);
}

TEST(MoeSchedule, StagesTheOutputOfAShortKWithBlockScales) {
  const MoeSchedule schedule(
      layer_of({WeightFormat::FP8Block, DType::E4M3}, 256, 7168, 256, 8, 4096), kHopper);
  EXPECT_TRUE(schedule.gemms.back().tiling().stages_output);
}

TEST(MoeSchedule, LetsTheGateQuantizeBlocksForManyTokens) {
  for (const int64_t inner : {320, 736}) {
    MoeSpec spec = layer_of({WeightFormat::FP8Block, DType::E4M3}, 32, 1024, inner, 4, 4096);
    spec.batch_invariant = true;
    EXPECT_TRUE(MoeSchedule(spec, kHopper).gemms.end()[-2].quantizes_blocks()) << inner;
  }
}

TEST(MoeSchedule, SpreadsTokensOnlyOverWideExpertsWithManyRows) {
  using enum WeightFormat;
  const auto spreads = [](Pairing pairing, int64_t experts, int64_t hidden, int64_t inner) {
    return MoeSchedule(layer_of(pairing, experts, hidden, inner, 4, 256), kHopper)
        .ranges.back()
        .spreads;
  };
  for (const Pairing pairing :
       {Pairing{NVFP4, DType::BF16}, {FP8Block, DType::E4M3}, {FP8, DType::E4M3}}) {
    EXPECT_TRUE(spreads(pairing, 2, 160, 2048)) << pairing;
    EXPECT_FALSE(spreads(pairing, 2, 160, 256)) << pairing;
    EXPECT_FALSE(spreads(pairing, 64, 160, 2048)) << pairing;
  }
  EXPECT_FALSE(spreads({FP8, DType::E4M3}, 2, 152, 2048));
  EXPECT_FALSE(spreads({MXFP8, DType::E4M3}, 2, 160, 2048));
}

using MoeKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(MoeKernels);

TEST_P(MoeKernels, ASampleCompilesWithNoWarning) {
  using enum WeightFormat;
  Random random(2);
  std::vector<BuiltinKernel> sample;
  for (const Pairing pairing : {Pairing{NVFP4, DType::BF16},
                                {NVFP4, DType::E2M1},
                                {MXFP4, DType::F16},
                                {FP8Block, DType::E4M3},
                                {FP8, DType::E4M3},
                                {BF16, DType::BF16}}) {
    MoeSchedule schedule(layer_of(pairing, 128, 2048, 768, 8, 4096), GetParam());
    KernelList kernels(GetParam());
    schedule.gemms[random.between(0, 9)].add_kernel(kernels);
    schedule.gemms.end()[-random.between(1, 2)].add_kernel(kernels);
    sample.insert(sample.end(), kernels.own.begin(), kernels.own.end());
  }
  expect_clean_builds(sample, GetParam());
  EXPECT_NO_THROW(MoePlan::precompile(layer_of({INT4, DType::BF16}, 8, 64, 64, 2, 1), GetParam()));
  EXPECT_NO_THROW(MoePlan::precompile({.gate_up = {{NVFP4, 64, 64}, 8},
                                       .down = {{NVFP4, 64, 64}, 8},
                                       .top_k = 2,
                                       .max_tokens = 1,
                                       .gate = {GateFunction::ReLU2},
                                       .shared_expert = true},
                                      GetParam()));
  EXPECT_NO_THROW(RoutingPlan::precompile({256, 8, Scoring::Sigmoid, true, 8, 4}, GetParam()));
}

}  // namespace
}  // namespace sluice::test
