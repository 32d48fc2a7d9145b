#pragma once

#include "linear.hpp"

namespace sluice::bench {

/// Times every candidate tiling of every case, as the linear suite times a plan, for the fit of the
/// cost model (fit.hpp). Throws if a sampled output is wrong.
void sweep_tilings(const Stream& stream, const LinearCases& cases, Report& report);

}  // namespace sluice::bench
