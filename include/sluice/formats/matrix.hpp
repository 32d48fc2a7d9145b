#pragma once

#include <iosfwd>
#include <span>
#include <string_view>

#include "sluice/core/tensor.hpp"

namespace sluice {

enum class WeightFormat : uint8_t { BF16, F16, F32, NVFP4, MXFP4 };

/// The lower-case name, such as "nvfp4".
std::string_view name(WeightFormat format);
std::ostream& operator<<(std::ostream& out, WeightFormat format);
/// The format of that name. Throws InvalidArgument, listing the names.
WeightFormat parse_weight_format(std::string_view text);

/// How many consecutive values of a row share a scale; 1 for a format with no scales.
int scale_block(WeightFormat format);

/// ModelOpt stores a factor, compressed-tensors a divisor.
enum class GlobalScaleRule : uint8_t { Multiply, Divide };

/// A weight W[N, K] in the layout that checkpoints use, on the host or on a device. Each part has
/// unit stride along its rows and needs no alignment.
struct MatrixView {
  WeightFormat format = WeightFormat::BF16;
  /// Plain formats: the values, [N, K]. FP4: e2m1 [N, K], or the same bytes as u8 [N, K/2].
  TensorView codes{};
  /// NVFP4: e4m3 [N, K/16]. MXFP4: e8m0 [N, K/32]. Either may be given as u8.
  TensorView scales{};
  /// One f32, or left out for 1.
  TensorView global_scale{};
  GlobalScaleRule global_scale_rule = GlobalScaleRule::Multiply;

  [[nodiscard]] int64_t n() const { return codes.shape[0]; }
  [[nodiscard]] int64_t k() const { return codes.shape[1] * (codes.dtype == DType::U8 ? 2 : 1); }
};

/// Throws InvalidArgument, naming the part, unless types and shapes agree with the format.
void validate(const MatrixView& matrix);

/// The exact values of one row of a valid host matrix; `values` holds K of them.
void decode_row(const MatrixView& matrix, int64_t row, std::span<double> values);

}  // namespace sluice
