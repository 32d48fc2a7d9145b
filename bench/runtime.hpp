#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// The host's time in each kind of call beside the bare driver's, and the time to get ready.
void run_runtime_suite(const Stream& stream, Report& report);

/// A row for a checkpoint in the page cache: from opening it until all of it is packed on the
/// device.
Row time_checkpoint_load(const Stream& stream);

}  // namespace sluice::bench
