#pragma once

#include <cstdint>

#include "sluice/core/dtype.hpp"

namespace sluice {

/// Eight bytes of elements that all hold `value`. Refuses what an integer type cannot hold.
uint64_t fill_pattern(DType dtype, double value);

}  // namespace sluice
