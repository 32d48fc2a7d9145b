#pragma once

#include <cstdint>
#include <span>

#include "sluice/core/dtype.hpp"

namespace sluice {

/// Reads consecutive floating-point elements exactly. `elements` needs no alignment.
void decode(DType dtype, const void* elements, std::span<double> values);

/// Writes consecutive floating-point elements, rounded once to nearest, ties to even. Types with no
/// infinity saturate; E2M1, which has no NaN either, stores one as zero. E8M0 is not supported:
/// which way a scale rounds is the quantiser's choice.
void encode(DType dtype, std::span<const double> values, void* elements);

}  // namespace sluice
