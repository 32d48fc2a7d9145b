#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// Times a Llama-8B engine's start with an empty kernel cache. Kernels that the process has loaded
/// are not compiled again, so run nothing before it.
void run_start_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
