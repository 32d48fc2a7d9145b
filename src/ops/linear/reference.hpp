#pragma once

#include "sluice/ops/linear_check.hpp"

namespace sluice {

/// Writes result.output: fp64 sums, rounded once. The operands have been checked.
void linear_reference(const LinearResult& result);

}  // namespace sluice
