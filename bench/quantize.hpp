#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// Times QuantizePlan and DequantizePlan beside a device copy. Throws if a sampled output is wrong.
void run_quantize_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
