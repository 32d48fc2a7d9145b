#pragma once

// Refits the GEMM cost model to the timings of a sweep (tune.hpp). It needs no GPU.

#include <filesystem>
#include <vector>

#include "gemm/cost_model.hpp"
#include "report.hpp"
#include "sluice/ops/linear.hpp"

namespace sluice::bench {

struct TimedTiling {
  gemm::Problem problem{};
  device::Tiling tiling{};
  int sms = 0;
  double us = 0;
};

/// For each problem, the timings of its candidate tilings.
using TilingSweep = std::vector<std::vector<TimedTiling>>;

/// A row holds all that the model reads, so a file outlives changes to the list of candidates.
Row sweep_row(const WeightSpec& weight, TimedTiling timed);

/// From a report that has such rows.
TilingSweep parse_sweep(const Row& report);

/// From the JSON file of such a report. Throws Io or InvalidFile.
TilingSweep read_sweep(const std::filesystem::path& path);

/// How much slower the model's choice is than a problem's fastest tiling: 0.05 is 5%.
struct Regret {
  double mean = 0;
  double worst = 0;
};

Regret regret(const TilingSweep& sweep, const gemm::CostConstants& cost);

/// Starts from today's constants, and leaves alone those on which the sweep has no bearing.
gemm::CostConstants fit_constants(const TilingSweep& sweep);

/// The regret and each constant, as they are today and refitted.
std::vector<Row> fit_report(const TilingSweep& sweep);

}  // namespace sluice::bench
