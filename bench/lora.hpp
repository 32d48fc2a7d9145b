#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `lora`: the four projections of a Llama 3 8B layer and its gate, with and without adapters. No
/// attention, norm or residual is timed. It throws if a sampled output of a timed case is wrong.
void run_lora_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
