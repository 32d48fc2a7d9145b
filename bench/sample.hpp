#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `sample`: SamplePlan with every option on, beside top-k and top-p alone, and rejection sampling.
/// It throws if a timed case's last row differs from the host's.
void run_sample_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
