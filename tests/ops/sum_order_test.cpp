// Tilings that split K alike give the same bits, and a batch-invariant schedule has only such.

#include "gemm/sum_order.hpp"

#include <map>

#include "ops/linear/schedule.hpp"
#include "ops/linear_fixture.hpp"
#include "ops/moe/schedule.hpp"
#include "support/cards.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;
using device::Tiling;
using gemm::SumOrder;

TEST(SumOrder, IsOneForAWeightWhateverTheRestOfTheSpecAndTheSms) {
  Random random(1);
  for (const Pairing pairing : all_pairings()) {
    DeviceProperties device = random.pick({kAmpere, kHopper, kHopper, kHopper});
    const auto extent = [&](int bits) {
      return random.between(1, int64_t{1} << random.between(0, bits));
    };
    LinearSpec spec{.weight = {pairing.format, extent(16), 32 * extent(10), pairing.activation,
                               Gating::None, pairing.format == INT4 ? 32 : 0},
                    .batch_invariant = true};
    const gemm::Problem problem = problem_of(spec, device);
    const SumOrder order = gemm::choose_sum_order(problem, device);
    for (const int64_t max_rows : {extent(6), extent(20)}) {
      spec.max_rows = max_rows;
      device.multiprocessors = random.pick({1, 78, 114, 132});
      const Schedule schedule = choose_schedule(spec, device);
      EXPECT_EQ(schedule.most_own_rows, max_rows);
      for (const RowRange& range : schedule.ranges)
        EXPECT_TRUE(SumOrder(range.tiling, problem.chunks) == order) << spec.weight;
    }
    if (bit_width(pairing.activation) != 16) continue;
    for (const Tiling& tiling : normalizing_tilings(spec, device)) {
      EXPECT_TRUE(SumOrder(tiling, problem.chunks) == order) << spec.weight;
    }
  }
}

TEST(SumOrder, LeavesKWholeInExperts) {
  const MoeSpec spec{.gate_up = {{NVFP4, 512, 7168, DType::BF16, Gating::Halves}, 256},
                     .down = {{FP8, 7168, 256, DType::E4M3}, 256},
                     .top_k = 8,
                     .max_tokens = 300,
                     .batch_invariant = true};
  for (const DeviceProperties& device : {kHopper, kBlackwell}) {
    for (const BankGemm& each : MoeSchedule(spec, device).gemms)
      EXPECT_EQ(each.tiling().k_splits(), 1);
  }
}

TEST(SumOrder, ItsOwnKernelsCompileWithNoWarning) {
  const LinearSpec int4{.weight = {INT4, 4096, 4096, DType::BF16, Gating::None, 128},
                        .batch_invariant = true};
  const LinearSpec blocks{
      .weight = {FP8Block, 28672, 4096, DType::E4M3}, .max_rows = 4096, .batch_invariant = true};
  const Tiling by_rows = choose_schedule(blocks, kHopper).ranges.back().tiling;
  ASSERT_TRUE(by_rows.is_by_rows());
  const auto normalizing = normalizing_tilings(int4, kHopper);
  ASSERT_EQ(normalizing.size(), 1);
  expect_clean_builds({gemm::gemm_kernel(by_rows, gemm_types(blocks)),
                       gemm::gemm_kernel(normalizing[0], gemm_types(int4))},
                      kHopper);
}

struct OrderCase {
  const char* name;
  Pairing pairing;
  std::optional<GateFunction> gate{};
  float soft_cap = 0;
  bool has_every_layout = false;
};

class OneSumOrder : public WithStream, public testing::WithParamInterface<OrderCase> {
 protected:
  void SetUp() override { open(Device::cuda(0)); }

  /// One for each main loop, kind of tile and, if the case asks, number of warps.
  [[nodiscard]] std::vector<Tiling> distinct_tilings(const LinearSpec& spec, int blocks) const {
    const DeviceProperties& device = context().properties();
    gemm::Problem problem = problem_of(spec, device);
    SumOrder order;
    if (blocks == 2 && !problem.portable) order.cuts = {problem.chunks / 2};
    std::map<std::tuple<device::Engine, bool, bool, bool, int>, Tiling> kinds;
    for (const int rows : {16, 600}) {
      problem.rows = rows;
      for (const Tiling& tiling : gemm::tilings_in_order(order, problem, device)) {
        const int warps = GetParam().has_every_layout && tiling.rows <= 16 ? tiling.warps_n : 0;
        kinds.try_emplace(
            {tiling.engine, tiling.rows <= 16, tiling.is_by_rows(), tiling.slices > 1, warps},
            tiling);
      }
    }
    std::vector<Tiling> tilings;
    tilings.reserve(kinds.size());
    for (const auto& [kind, tiling] : kinds) tilings.push_back(tiling);
    return tilings;
  }
};

INSTANTIATE_TEST_SUITE_P(
    , OneSumOrder,
    testing::Values(OrderCase{"Layouts", {NVFP4, DType::BF16}, GateFunction::SwiGLU, 0, true},
                    OrderCase{"Int4", {INT4, DType::BF16}, GateFunction::GeGLU},
                    OrderCase{"WideChannels", {MXFP4, DType::F16}},
                    OrderCase{"Blocks", {FP8Block, DType::E4M3}},
                    OrderCase{"GatedBlocks", {FP8Block, DType::E4M3}, GateFunction::ClampedSwiGLU},
                    OrderCase{"Fp8", {FP8, DType::E4M3}, GateFunction::GeGLUTanh},
                    OrderCase{"Relu2", {BF16, DType::BF16}, GateFunction::ReLU2},
                    OrderCase{"SoftCap", {F16, DType::F16}, {}, 30}),
    [](const auto& info) { return info.param.name; });

TEST_P(OneSumOrder, GivesTheSameBitsInEveryMainLoopAndEpilogue) {
  constexpr int64_t kRows = 140, kN = 256, kK = 1024;
  const auto& [name, pairing, gate, soft_cap, has_every_layout] = GetParam();
  const bool is_gated = gate && gate != GateFunction::ReLU2;
  Random random(1);
  LinearResult product{.weights = {random_matrix(random, pairing.format, kN, kK)},
                       .gating = is_gated ? Gating::Interleaved : Gating::None,
                       .gate = {gate.value_or(GateFunction::SwiGLU)},
                       .bias = random.normal(DType::F32, {kN}),
                       .residual = random.normal(DType::F32, {kRows, is_gated ? kN / 2 : kN}),
                       .alpha = 0.037F,
                       .beta = -0.7F,
                       .soft_cap = soft_cap};
  if (pairing.format == MXFP4) {
    product.weights[0].scales =
        generate_bytes({kN, kK / 32}, [](int64_t i) { return i % 1000 == 0 ? 3 : 125; });
  }
  add_input(random, product, pairing.activation, kRows);
  const LinearSpec spec{.weight = {pairing.format, kN, kK, pairing.activation, Gating::None, 128},
                        .batch_invariant = true};
  for (const int blocks : {1, 2}) {
    product.output = {};
    for (const Tiling& tiling : distinct_tilings(spec, blocks)) {
      const TensorView output = run_linear(
          stream(), false, product,
          {.output = DType::F32, .tiling = tiling, .multiprocessors = 3, .batch_invariant = true});
      if (!product.output.is_set()) product.output = output;
      EXPECT_TRUE(bytes_of(output) == bytes_of(product.output)) << gemm::describe(tiling);
    }
    ASSERT_TRUE(product.output.is_set());
  }
  expect_within_bound(product);
}

}  // namespace
}  // namespace sluice::test
