#include "bench/fit.hpp"

#include <gmock/gmock.h>

#include <random>

#include "ops/linear/schedule.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"
#include "support/temp_folder.hpp"

namespace sluice::bench {
namespace {

/// The report of a sweep on a GPU that follows the model with these constants.
Row synthetic_report(const gemm::CostConstants& truth, const std::vector<int>& row_counts,
                     double noise) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> jitter(1 - noise, 1 + noise);
  Row rows = Row::array();
  for (const WeightSpec& weight : {WeightSpec{WeightFormat::NVFP4, 4096, 14336, DType::BF16},
                                   WeightSpec{WeightFormat::FP8Block, 6144, 4096, DType::E4M3}}) {
    gemm::Problem problem = problem_of({.weight = weight, .max_rows = 1}, test::kHopper);
    for (const int count : row_counts) {
      problem.rows = count;
      for (const device::Tiling& tiling : gemm::candidate_tilings(problem, test::kHopper)) {
        const double us = gemm::estimate_time(tiling, problem, test::kHopper, truth);
        rows.push_back(sweep_row(
            weight, {problem, tiling, test::kHopper.multiprocessors, us * jitter(random)}));
      }
    }
  }
  return {{"rows", rows}};
}

TilingSweep through_a_file(const std::string& text) {
  const test::TempFolder folder;
  folder.write("sweep.json", text);
  return read_sweep(folder.path() / "sweep.json");
}

TEST(CostModelFit, KeepsConstantsThatExplainTheFile) {
  const TilingSweep sweep = through_a_file(synthetic_report({}, {1, 16, 128, 1000}, 0).dump());
  ASSERT_EQ(sweep.size(), 8);
  for (const auto& timings : sweep) {
    for (const TimedTiling& timed : timings) {
      ASSERT_EQ(gemm::estimate_time(timed.tiling, timed.problem, test::kHopper), timed.us);
    }
  }
  const std::vector<Row> report = fit_report(sweep);
  EXPECT_EQ(std::stod(report[0]["today"].get<std::string>()), 0);
  for (const Row& row : report) EXPECT_EQ(row["today"], row["refitted"]) << row;
}

TEST(CostModelFit, FindsTheConstantsOfAnotherGpu) {
  const gemm::CostConstants truth{
      .dram_bytes_per_us = 3e6, .cluster_split_k_per_block = 1.2, .launch = 3};
  const TilingSweep sweep = through_a_file(synthetic_report(truth, {1, 16, 128}, 0.005).dump());
  EXPECT_GT(regret(sweep, {}).worst, 0.1);

  const gemm::CostConstants fitted = fit_constants(sweep);
  EXPECT_LT(regret(sweep, fitted).worst, 0.02);
  EXPECT_NEAR(fitted.dram_bytes_per_us / truth.dram_bytes_per_us, 1, 0.1);
  EXPECT_NEAR(fitted.cluster_split_k_per_block / truth.cluster_split_k_per_block, 1, 0.1);
}

TEST(CostModelFit, LeavesConstantsThatNoTimingDependsOn) {
  // One row never runs on wgmma with dequantised weights.
  const Row report = synthetic_report({.dram_bytes_per_us = 3e6, .issue_4_bit = 40}, {1}, 0.005);
  EXPECT_EQ(fit_constants(through_a_file(report.dump())).issue_4_bit,
            gemm::CostConstants{}.issue_4_bit);
}

TEST(CostModelFit, RefusesOtherFiles) {
  Row report = synthetic_report({}, {1}, 0);
  report["rows"][0]["cluster"] = 0;
  EXPECT_THAT([&] { through_a_file(report.dump()); },
              test::fails_with(ErrorCode::InvalidFile, "cluster"));
  EXPECT_THAT([&] { through_a_file(R"({"rows": [{"suite": "linear"}]})"); },
              test::fails_with(ErrorCode::InvalidFile, "got none"));
  EXPECT_THAT([&] { through_a_file("{"); }, test::fails_with(ErrorCode::InvalidFile, "sweep.json"));
  EXPECT_THAT([&] { read_sweep("no/such/sweep.json"); },
              test::fails_with(ErrorCode::Io, "cannot read"));
}

}  // namespace
}  // namespace sluice::bench
