#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `options`: what each fused option costs, beside the same plan without it, at a decode size and a
/// prefill size. It throws if the sampled outputs of a timed case are wrong.
void run_options_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
