#pragma once

#include "linear.hpp"

namespace sluice::bench {

/// Times ordinary calls that lie off the other suites' grids, each beside a neighbour on them.
void run_cliffs_suite(const Stream& stream, Report& report);

/// Odd shapes, up to 1100 rows.
LinearCases sweep_cases();

/// Times every row count up to the most of `cases.rows`, of each shape and of that shape rounded up
/// to multiples of 128. It lists the calls that cost over 1.25 times a larger one: of each run of
/// such row counts, the worst.
void sweep_for_cliffs(const Stream& stream, const LinearCases& cases, Report& report);

}  // namespace sluice::bench
