#pragma once

#include "data.hpp"
#include "moe_case.hpp"
#include "report.hpp"

namespace sluice::bench {

/// Every combination of these is timed.
struct MoeCases {
  std::vector<TimedFormat> formats{{WeightFormat::NVFP4},
                                   {WeightFormat::MXFP4},
                                   {WeightFormat::FP8Block},
                                   {WeightFormat::BF16},
                                   {WeightFormat::MXFP4, true}};
  /// Qwen3-30B-A3B, gpt-oss-20b, and an eighth of DeepSeek-V3's width.
  std::vector<MoeShape> shapes{{128, 2048, 768, 8}, {32, 2880, 2880, 4}, {256, 7168, 256, 8}};
  std::vector<int64_t> tokens{1, 16, 64, 512, 4096};
  /// Also times the batch-invariant plan.
  bool invariant = false;
};

/// Throws if the sampled tokens of a timed case are wrong.
void run_moe_suite(const Stream& stream, const MoeCases& cases, Report& report);

}  // namespace sluice::bench
