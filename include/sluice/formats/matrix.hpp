#pragma once

#include <iosfwd>
#include <span>
#include <string_view>
#include <vector>

#include "sluice/core/tensor.hpp"

namespace sluice {

enum class WeightFormat : uint8_t { BF16, F16, F32, NVFP4, MXFP4, FP8, FP8Block, MXFP8, INT4 };

/// All of them, in order.
std::vector<WeightFormat> weight_formats();

/// The lower-case name, such as "nvfp4" or "fp8-block".
std::string_view name(WeightFormat format);
std::ostream& operator<<(std::ostream& out, WeightFormat format);
/// The format of that name. Throws InvalidArgument, listing the names.
WeightFormat parse_weight_format(std::string_view text);

/// True for bf16, f16 and f32, which have no scales.
bool is_plain(WeightFormat format);

/// How many consecutive values of a row share a scale, where the format fixes that: 16, 32 or 128.
/// Otherwise 1.
int scale_block(WeightFormat format);

/// ModelOpt stores a factor, compressed-tensors a divisor.
enum class GlobalScaleRule : uint8_t { Multiply, Divide };

/// Swizzled is the 128x4 layout of cuBLASLt and Blackwell. Of R by C scales, (r, c) is byte
/// (r / 128 * ceil(C / 4) + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4.
enum class ScaleLayout : uint8_t { RowMajor, Swizzled };

/// How INT4 lies in i32 words of eight nibbles, with G = ceil(K / group_size).
///
///                      codes            scales   zeros
///   CompressedTensors  [N, ceil(K/8)]   [N, G]   [ceil(N/8), G]
///   AWQ                [K, N/8]         [G, N]   [G, N/8]         nibbles hold 0 2 4 6 1 3 5 7
///   GPTQ               [K/8, N]         [G, N]   [G, ceil(N/8)]   each word less 0x11111111
///   GPTQv2             [K/8, N]         [G, N]   [G, ceil(N/8)]
enum class Int4Layout : uint8_t { CompressedTensors, AWQ, GPTQ, GPTQv2 };

/// A weight W[N, K], or quantised activations [M, K], in the layout that checkpoints use, on the
/// host or on a device. A value is (code - zero) * scale * global scale. No part needs alignment.
/// Scales of FP8, FP8Block and INT4 may have any strides; other parts have unit stride along rows.
struct MatrixView {
  WeightFormat format = WeightFormat::BF16;
  /// Plain formats: the values, [N, K]. FP4: e2m1 [N, K], or the same bytes as u8 [N, K/2].
  /// FP8, FP8Block and MXFP8: e4m3 or u8 [N, K]. INT4: see Int4Layout.
  TensorView codes{};
  /// NVFP4: e4m3 [N, K/16]. MXFP4 and MXFP8: e8m0 [N, K/32].
  /// FP8: f32, bf16 or f16; one for all, or one a row as [N] or [N, 1].
  /// FP8Block: those or e8m0; [ceil(N/128), ceil(K/128)], or [N, ceil(K/128)] for blocks of one
  /// row. INT4: f32, bf16 or f16; see Int4Layout. One-byte scales may be given as u8.
  TensorView scales{};
  /// One f32, or left out for 1.
  TensorView global_scale{};
  GlobalScaleRule global_scale_rule = GlobalScaleRule::Multiply;
  /// NVFP4, MXFP4 and MXFP8 only. Swizzled scales are contiguous, of any shape, and hold whole
  /// bands of 128 rows. Their padding is never read.
  ScaleLayout scale_layout = ScaleLayout::RowMajor;

  // INT4 only.
  /// Left out, every zero is 8.
  TensorView zeros{};
  /// Act-order: i32 [K], each column's group. Left out, that is k / group_size. An index that is no
  /// group is refused on the host, and on a device makes its column NaN.
  TensorView group_index{};
  int64_t group_size = 0;
  Int4Layout int4_layout = Int4Layout::CompressedTensors;

  [[nodiscard]] int64_t n() const;
  [[nodiscard]] int64_t k() const;
};

/// Throws InvalidArgument, naming the part, unless types and shapes agree with the format.
void validate(const MatrixView& matrix);

/// Rows [begin, end), sharing the matrix's memory. `begin` is a multiple of 128 with 128x128 blocks
/// or swizzled scales, and of 8 for INT4; for AWQ so is `end`.
MatrixView slice_rows(const MatrixView& matrix, int64_t begin, int64_t end);

/// Columns [begin, end), sharing the matrix's memory. `begin` is the first of those that share a
/// scale, unless one scale covers them all. Swizzled scales and act-order are Unsupported.
MatrixView slice_columns(const MatrixView& matrix, int64_t begin, int64_t end);

/// The exact values of one row of a valid host matrix; `values` holds K of them.
void decode_row(const MatrixView& matrix, int64_t row, std::span<double> values);

}  // namespace sluice
