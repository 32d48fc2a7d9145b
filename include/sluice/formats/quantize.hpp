#pragma once

#include <optional>

#include "sluice/formats/matrix.hpp"

namespace sluice {

struct QuantizeOptions {
  /// NVFP4 only: the magnitude that the global scale is chosen for; larger values saturate. By
  /// default the matrix's own largest. Matrices quantised with one value share a global scale.
  std::optional<float> largest_magnitude{};
};

/// The largest absolute value in a plain host matrix. Throws InvalidArgument on a NaN or infinity.
float largest_magnitude(const MatrixView& plain);

/// Rounds a bf16, f16 or f32 host matrix to NVFP4 or MXFP4. The result owns its memory: u8 codes
/// [N, K/2], scales, and for NVFP4 a global scale that divides. Throws InvalidArgument on a NaN or
/// infinity, or if K is no multiple of the format's block. docs/checkpoints.md has the arithmetic.
MatrixView quantize(const MatrixView& plain, WeightFormat format,
                    const QuantizeOptions& options = {});

/// The values of any host matrix, as a new bf16, f16 or f32 tensor [N, K]. FP4 is scaled in f32, as
/// other loaders do it; decode_row gives exact values.
TensorView dequantize(const MatrixView& matrix, DType dtype);

}  // namespace sluice
