#pragma once

#include <optional>

#include "sluice/formats/matrix.hpp"

namespace sluice {

/// How many rows share an FP8 scale: one, 128 (FP8Block only) or all (FP8 only).
enum class ScaleSpan : uint8_t { Row, Block, Tensor };

struct QuantizeOptions {
  /// NVFP4, and FP8 with one scale: the magnitude that the matrix's scale is chosen for; larger
  /// values saturate. By default its own largest. Matrices quantised with one value share the
  /// scale.
  std::optional<float> largest_magnitude{};
  /// By default as weights have it: Block for FP8Block, otherwise Row.
  std::optional<ScaleSpan> span{};
  /// FP8 and FP8Block: rounds scales up to powers of two.
  bool power_of_two = false;
  /// FP8 and FP8Block: f32, bf16 or f16. Scales are rounded up to it.
  DType scale_dtype = DType::F32;
  /// NVFP4, MXFP4 and MXFP8. Swizzled scales are padded with zeros.
  ScaleLayout scale_layout = ScaleLayout::RowMajor;
};

/// The largest absolute value in a plain host matrix. Throws InvalidArgument on a NaN or infinity.
float largest_magnitude(const MatrixView& plain);

/// Rounds a bf16, f16 or f32 host matrix to NVFP4, MXFP4, FP8, FP8Block or MXFP8. The result owns
/// its memory. FP4 codes are u8 [N, K/2], and NVFP4's global scale divides. Throws InvalidArgument
/// on a NaN or infinity, or if K does not suit the format. docs/quantize.md has the arithmetic.
MatrixView quantize(const MatrixView& plain, WeightFormat format,
                    const QuantizeOptions& options = {});

/// The values of any host matrix, as a new bf16, f16 or f32 tensor [N, K]. Codes are scaled in f32,
/// as other loaders do it; decode_row gives exact values.
TensorView dequantize(const MatrixView& matrix, DType dtype);

}  // namespace sluice
