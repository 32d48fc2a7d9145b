#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `recurrent`: decode as a whole layer, and prefill as the recurrence alone and as a whole layer.
/// It throws if the start of a timed case's last sequence is wrong.
void run_recurrent_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
