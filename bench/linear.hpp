#pragma once

#include <array>
#include <vector>

#include "data.hpp"
#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// Every combination of these is timed.
struct LinearCases {
  std::vector<TimedFormat> formats{{WeightFormat::NVFP4},       {WeightFormat::MXFP4},
                                   {WeightFormat::INT4},        {WeightFormat::MXFP8},
                                   {WeightFormat::FP8Block},    {WeightFormat::FP8},
                                   {WeightFormat::BF16},        {WeightFormat::NVFP4, true},
                                   {WeightFormat::MXFP4, true}, {WeightFormat::INT4, true}};
  /// N and K, from Llama 3 8B and 70B and from gpt-oss.
  std::vector<std::array<int64_t, 2>> shapes{{6144, 4096},  {4096, 4096},  {28672, 4096},
                                             {4096, 14336}, {57344, 8192}, {8192, 28672},
                                             {5120, 2880}};
  std::vector<int64_t> rows{1, 2, 8, 16, 32, 64, 128, 256, 1024, 4096};
  /// In place of each format's.
  std::optional<DType> activation{};
  bool portable = false;
  /// Also times the batch-invariant plan.
  bool invariant = false;

  /// One for each format and shape, which takes the most of `rows`.
  [[nodiscard]] std::vector<LinearSpec> specs() const;
};

/// Throws if a sampled output of a timed case is wrong.
void run_linear_suite(const Stream& stream, const LinearCases& cases, Report& report);

}  // namespace sluice::bench
