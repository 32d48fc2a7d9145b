#pragma once

// The arithmetic of the host's quantisers, into memory that exists. Operands are valid and agree.
// NaN and infinity count towards no scale: FP8 stores them as NaN, and FP4 makes their block NaN.

#include "sluice/formats/matrix.hpp"

namespace sluice {

struct Magnitudes {
  float largest_finite = 0;
  float largest = 0;  ///< NaN if any value is.
};

Magnitudes magnitudes(const TensorView& plain);

/// Writes NVFP4's global scale, or FP8's only scale, for values up to `largest`.
void write_tensor_scale(const MatrixView& result, float largest, bool power_of_two);

/// Writes codes and the scales of rows and blocks. With `has_tensor_scale`, reads that one.
Magnitudes round_into(const TensorView& plain, const MatrixView& result, bool has_tensor_scale,
                      bool power_of_two);

}  // namespace sluice
