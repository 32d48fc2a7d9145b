// Choosing and compiling kernels, which needs no GPU.

#include "ops/linear/schedule.hpp"

#include <gmock/gmock.h>

#include "matmul/product.hpp"
#include "matmul/source.hpp"
#include "ops/pack/packed_state.hpp"
#include "support/expect_error.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

using device::Engine;

const DeviceProperties kAmpere{"A100", 80, 108, 163 << 10, 164 << 10};
const DeviceProperties kHopper{"H100", 90, 132, 227 << 10, 228 << 10};
const DeviceProperties kBlackwell{"RTX 5090", 120, 170, 99 << 10, 100 << 10};

TEST(Schedule, CoversEveryRowCountWithinTheDevicesLimits) {
  Random random(1);
  for (int trial = 0; trial < 60; ++trial) {
    DeviceProperties device = random.pick({kAmpere, kHopper, kHopper, kBlackwell});
    device.multiprocessors = random.pick({device.multiprocessors, 1, 16, 114});
    const auto extent = [&](int bits) {
      return random.between(1, int64_t{1} << random.between(0, bits));
    };
    const LinearSpec spec{.weight = {random.pick({WeightFormat::NVFP4, WeightFormat::MXFP4}),
                                     extent(20), 32 * extent(25)},
                          .max_rows = extent(20),
                          .portable = trial % 5 == 0};
    int64_t covered = 0;
    for (const auto& [most_rows, tiling] : choose_schedule(spec, device)) {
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

TEST(Schedule, StreamsOneRowAndUsesWarpgroupsForMany) {
  const auto ranges = choose_schedule({{WeightFormat::NVFP4, 4096, 4096}, 4096}, kHopper);
  EXPECT_EQ(ranges.front().tiling.engine, Engine::Streaming);
  EXPECT_EQ(ranges.back().tiling.engine, Engine::Warpgroup);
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
  const device::Tiling tiling{.engine = Engine::Warpgroup, .rows = 256, .warps_n = 8, .pieces = 4};
  const device::DenseWork work = matmul::dense_work(tiling, 1024, 5120, 132);
  EXPECT_EQ(work.whole, 132);
  EXPECT_EQ(work.count, 132 + 28 * 4);
}

class KernelSample : public testing::TestWithParam<DeviceProperties> {};
INSTANTIATE_TEST_SUITE_P(, KernelSample, testing::Values(kAmpere, kHopper, kBlackwell),
                         [](const auto& info) { return info.param.architecture(); });

// A warning here is most often ptxas running each wgmma alone, which halves the speed.
TEST_P(KernelSample, CompilesWithNoWarningOrSpill) {
  std::vector<Source> sources;
  for (const LinearSpec& spec :
       {LinearSpec{{WeightFormat::NVFP4, 6144, 4096}, 4096},
        LinearSpec{{WeightFormat::MXFP4, 28672, 2880, DType::F16}, 4096, DType::F32}}) {
    for (const BuiltinKernel& kernel : pack_kernels(spec.weight))
      sources.push_back(kernel.source());
    for (const RowRange& range : choose_schedule(spec, GetParam())) {
      const matmul::ProductTypes types{spec.weight.format, spec.weight.activation,
                                       spec.output.value_or(spec.weight.activation)};
      sources.push_back(matmul::product_kernel(range.tiling, types).source());
      sources.back().options.emplace_back("--ptxas-options=--warn-on-local-memory-usage");
    }
  }
  const auto binaries = compile_all(Compiler::shared(), sources, GetParam().architecture());
  for (size_t i = 0; i < sources.size(); ++i) {
    EXPECT_FALSE(binaries[i].image.empty());
    EXPECT_EQ(binaries[i].log, "") << sources[i].text.substr(sources[i].text.find("constexpr") + 1);
  }
}

}  // namespace
}  // namespace sluice::test
