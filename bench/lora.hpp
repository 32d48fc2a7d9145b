#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `lora`: a whole Llama 3 8B layer, with and without adapters.
void run_lora_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench
