// Choosing and compiling kernels, which needs no GPU.

#include "ops/linear/schedule.hpp"

#include <gmock/gmock.h>

#include "gemm/gemm.hpp"
#include "ops/linear/library_path.hpp"
#include "ops/linear/staging.hpp"
#include "ops/linear_fixture.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"
#include "weights/pack/packed_state.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::test {
namespace {

using device::Engine;

WeightSpec weight_of(Pairing pairing, int64_t n, int64_t k) {
  return {.format = pairing.format,
          .n = n,
          .k = k,
          .activation = pairing.activation,
          .group_size = pairing.format == WeightFormat::INT4 ? 128 : 0};
}

TEST(Schedule, CoversEveryRowCountWithinTheDevicesLimits) {
  Random random(1);
  for (int trial = 0; trial < 190; ++trial) {
    DeviceProperties device = random.pick({kAmpere, kHopper, kHopper, kBlackwell});
    device.multiprocessors = random.pick({device.multiprocessors, 1, 16, 114});
    const auto extent = [&](int bits) {
      return random.between(1, int64_t{1} << random.between(0, bits));
    };
    const LinearSpec spec{.weight = weight_of(all_pairings()[trial % all_pairings().size()],
                                              extent(20), 32 * extent(25)),
                          .max_rows = extent(20),
                          .portable = trial % 5 == 0};
    int64_t covered = 0;
    for (const auto& [most_rows, tiling] : choose_schedule(spec, device).ranges) {
      EXPECT_GT(most_rows, covered);
      covered = most_rows;
      EXPECT_LE(tiling.threads(), 1024);
      EXPECT_LE(tiling.shared_bytes(), device.shared_bytes_per_block);
      EXPECT_EQ(tiling.engine == Engine::Portable,
                spec.portable || device.compute_capability != 90);
      if (tiling.engine == Engine::Portable) {
        EXPECT_LE(tiling.shared_bytes(), 99 << 10);
      }
    }
    EXPECT_EQ(covered, spec.max_rows) << spec.weight;
  }
}

TEST(Schedule, OffersEveryRowCountTilesThatStoreOnlyTheirOwnRows) {
  for (const Pairing pairing : all_pairings()) {
    if (pairing.activation == DType::F16) continue;  // It has the tiles of bf16.
    for (const DeviceProperties& device : {kHopper, kBlackwell}) {
      gemm::Problem problem = problem_of({weight_of(pairing, 64, 4096)}, device);
      for (problem.rows = 1; problem.rows < 600; problem.rows += problem.rows < 70 ? 1 : 29) {
        for (const device::Tiling& tiling : gemm::candidate_tilings(problem, device)) {
          if (tiling.rows % (8 * tiling.slices) == 0 || problem.rows <= tiling.rows) continue;
          FAIL() << gemm::describe(tiling) << " for " << problem.rows << " rows of " << pairing;
        }
      }
    }
  }
}

TEST(Schedule, NoKernelCompilesWhoseTilesEndInsideAFragment) {
  const LinearSpec spec{{WeightFormat::F32, 1, 4096, DType::F32}, 4};
  device::Tiling tiling = choose_schedule(spec, kHopper).ranges.back().tiling;
  ASSERT_EQ(tiling.rows, 4);
  tiling.holds_all_rows = false;
  EXPECT_THAT([&] { precompile_builtins({gemm::gemm_kernel(tiling, gemm_types(spec))}, kHopper); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("must not end inside a fragment")));
}

TEST(Schedule, StreamsOneRowAndUsesWarpgroupsForMany) {
  const auto ranges = choose_schedule({{WeightFormat::NVFP4, 4096, 4096}, 4096}, kHopper).ranges;
  EXPECT_EQ(ranges.front().tiling.engine, Engine::Streaming);
  EXPECT_EQ(ranges.back().tiling.engine, Engine::Warpgroup);
}

TEST(Schedule, CutsOnlyLargePlainWeightsIntoShortBlocks) {
  const auto blocks = [](const device::Tiling& tiling, int n) {
    return tiling.k_splits() > 1 ? device::divide_up(n, tiling.channels()) * tiling.cluster : 132;
  };
  for (const auto& [format, n, are_short] : {std::tuple{WeightFormat::BF16, 28672, true},
                                             {WeightFormat::BF16, 4096, false},
                                             {WeightFormat::NVFP4, 28672, false}}) {
    const LinearSpec spec{{format, n, 4096}, 32};
    for (const RowRange& range : choose_schedule(spec, kHopper).ranges)
      EXPECT_EQ(blocks(range.tiling, n) > 4 * 132, are_short) << spec.weight << range.most_rows;
    EXPECT_EQ(blocks(normalizing_tilings(spec, kHopper).at(0), n) > 4 * 132, are_short);
  }
}

TEST(Schedule, MulticastsOnlyPlainWeightsAmongManyRows) {
  const auto ranges = [](Pairing pairing) {
    return choose_schedule({weight_of(pairing, 4096, 4096), 8192}, kHopper).ranges;
  };
  EXPECT_TRUE(ranges({WeightFormat::BF16, DType::BF16}).back().tiling.multicasts);
  EXPECT_TRUE(ranges({WeightFormat::FP8, DType::E4M3}).back().tiling.multicasts);
  EXPECT_FALSE(ranges({WeightFormat::FP8, DType::E4M3}).front().tiling.multicasts);
  EXPECT_FALSE(ranges({WeightFormat::NVFP4, DType::BF16}).back().tiling.multicasts);
}

TEST(Schedule, FillsTheGpuJustAbove512Rows) {
  const auto ranges = choose_schedule({{WeightFormat::NVFP4, 4096, 4096}, 4096}, kHopper).ranges;
  const device::Tiling tiling =
      std::ranges::lower_bound(ranges, 513, {}, &RowRange::most_rows)->tiling;
  EXPECT_THAT(gemm::dense_work(tiling, 513, 4096, 132).count,
              testing::AllOf(testing::Gt(120), testing::Le(132)));
}

TEST(Schedule, LeavesOnlyLargePlainProductsToTheLibrary) {
  LinearSpec spec{{WeightFormat::BF16, 4096, 4096}, 4096};
  EXPECT_LT(choose_schedule(spec, kHopper).most_own_rows, 4096);
  EXPECT_EQ(choose_schedule({{WeightFormat::BF16, 4096, 4100}, 4096}, kHopper).most_own_rows, 4096);
  spec.weight.gating = Gating::Halves;
  EXPECT_EQ(choose_schedule(spec, kHopper).most_own_rows, 4096);
}

TEST(Schedule, RefusesACardBeforeAmpere) {
  const DeviceProperties turing{"T4", 75, 40, 64 << 10, 64 << 10};
  EXPECT_THAT(
      [&] {
        LinearPlan::precompile({{WeightFormat::NVFP4, 64, 64}, 1}, turing);
      },
      fails_with(ErrorCode::Unsupported, "expected sm_80 or newer, got T4"));
}

TEST(DenseWork, CutsALastPartialRoundIntoPieces) {
  const device::Tiling tiling{.engine = Engine::Warpgroup, .rows = 256, .warps_n = 8, .slices = 4};
  const device::DenseWork work = gemm::dense_work(tiling, 1024, 5120, 132);
  EXPECT_EQ(work.whole, 132);
  EXPECT_EQ(work.count, 132 + 28 * 4);
}

using KernelSample = OnEveryCard;
SLUICE_ON_EVERY_CARD(KernelSample);

TEST_P(KernelSample, CompilesWithNoWarningAndSumsInRegisters) {
  KernelList sample(GetParam());
  Random random(2);
  for (const Pairing pairing : all_pairings()) {
    LinearSpec spec{weight_of(pairing, random.pick({4096, 6144, 28672}), 2880), 4096};
    spec.weight.act_order = pairing.format == WeightFormat::INT4 && !is_w4a8(spec.weight);
    if (random.coin()) spec.weight.gating = Gating::Halves;
    if (random.coin()) spec.output = DType::F32;
    for (const BuiltinKernel& kernel : pack_kernels(spec.weight)) sample.add(kernel);
    sample.add(unpack_kernel(spec.weight));
    (void)LibraryPath(spec, 0, sample);
    const auto ranges = choose_schedule(spec, GetParam(), block_scaled_mma(spec, sample)).ranges;
    if (Staging::is_needed(spec.weight)) (void)Staging(spec.weight, ranges[0].tiling, sample);
    for (const RowRange& range :
         {ranges[random.between(0, std::ssize(ranges) - 2)], ranges.back()}) {
      sample.add(gemm::gemm_kernel(range.tiling, gemm_types(spec)));
    }
    if (pairing.activation != DType::BF16) continue;
    for (const device::Tiling& tiling : normalizing_tilings(spec, GetParam()))
      sample.add(gemm::gemm_kernel(tiling, gemm_types(spec)));
  }
  const LinearSpec capped{
      .weight = {WeightFormat::BF16, 4096, 2880}, .max_rows = 8, .soft_cap = 30};
  const LinearSpec squared{.weight = {WeightFormat::FP8Block, 4096, 2880, DType::E4M3},
                           .max_rows = 4096,
                           .gate = Gate{GateFunction::ReLU2}};
  for (const LinearSpec& spec : {capped, squared}) {
    sample.add(gemm::gemm_kernel(choose_schedule(spec, GetParam()).ranges.back().tiling,
                                 gemm_types(spec)));
  }
  expect_clean_builds(sample.own, GetParam());
}

}  // namespace
}  // namespace sluice::test
