#pragma once

#include <string>
#include <vector>

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

struct StepCases {
  std::string model;  ///< Empty for all.
  /// By default those that each model has a target in.
  std::vector<WeightFormat> formats;
  std::vector<int64_t> batches{1, 32};
  int64_t context = 1024;
  bool invariant = false;  ///< Also time each case with batch invariance.
  bool timeline = false;   ///< Also report the stages in the middle of each step.
};

/// Times the example decoder's graph, on real models' shapes with random weights.
void run_step_suite(const Stream& stream, const StepCases& cases, Report& report);

/// Times its eager prefill of one prompt, to the first token.
void run_model_prefill_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
