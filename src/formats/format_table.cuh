#pragma once

// The table of weight formats, read by the host and by kernels. Other code asks it for a property,
// or switches on CodeType or Scaling with no default, so that the compiler finds what is left out.

namespace sluice::device {

/// WeightFormat for kernels, which cannot include public headers. The host checks that they agree.
enum class StoredFormat : unsigned char {
  BF16,
  F16,
  F32,
  NVFP4,
  MXFP4,
  FP8,
  FP8Block,
  MXFP8,
  INT4
};

enum class CodeType { BF16, F16, F32, E4M3, E2M1, Int4 };

enum class Scaling {
  None,
  Row,    ///< A float for each row, or one for all.
  Block,  ///< A float for each 128x128 or 1x128 block.
  Group,  ///< A float and a zero point for each `group_size` columns, in an Int4Layout.
  NV,     ///< An E4M3 for each block of a row, under a global scale.
  MX,     ///< An E8M0 for each block of a row.
};

struct FormatTraits {
  const char* name;
  CodeType code;
  Scaling scaling;
  int block;             ///< Columns that share a scale, where the format fixes that. Otherwise 1.
  bool takes_own_input;  ///< A GEMM's input may be in the weight's format.
  /// The struct with its tile, recoder and dequantiser. In lower case, the name of its file.
  const char* dequantizer;
  int scale_words;  ///< Of a packed tile's TileShare. With groups: for each block, and for bf16.
  /// For the error bound: the weight that tensor cores see as 1 is at most this times the global
  /// scale (None and NV), or times the row's largest weight.
  double unit;

  [[nodiscard]] constexpr bool is_microscaled() const {
    return scaling == Scaling::NV || scaling == Scaling::MX;
  }
};

/// `Format` is StoredFormat or WeightFormat. A value that is no format has no name.
template <class Format>
constexpr FormatTraits format_traits(Format format) {
  using enum CodeType;
  using enum Scaling;
  // clang-format off
  switch (format) {
    case Format::BF16:     return {"bf16",      BF16, None,    1, true,  "Plain",    0,   1};
    case Format::F16:      return {"f16",       F16,  None,    1, true,  "Plain",    0,   1};
    case Format::F32:      return {"f32",       F32,  None,    1, true,  "Plain",    0,   1};
    case Format::NVFP4:    return {"nvfp4",     E2M1, NV,     16, true,  "Nvfp4",    2, 128};
    case Format::MXFP4:    return {"mxfp4",     E2M1, MX,     32, false, "Mxfp4",    1,   1};
    case Format::FP8:      return {"fp8",       E4M3, Row,     1, true,  "Mxfp8",    1,   8};
    case Format::FP8Block: return {"fp8-block", E4M3, Block, 128, true,  "Fp8Block", 1,   8};
    case Format::MXFP8:    return {"mxfp8",     E4M3, MX,     32, true,  "Mxfp8",    1,   8};
    case Format::INT4:     return {"int4",      Int4, Group,   1, false, "Int4",     1, 128};
  }
  // clang-format on
  return {};
}

/// Whether a format has this CodeType or Scaling. For a format known only at run time it compiles
/// to a comparison or two, where format_traits() would be a look-up in memory.
template <auto kProperty, int kIndex = 0>
constexpr bool format_has(StoredFormat format) {
  constexpr FormatTraits kRow = format_traits(StoredFormat{kIndex});
  if constexpr (kRow.name == nullptr) {
    return false;
  } else if constexpr (
      requires { requires kRow.code == kProperty; } ||
      requires { requires kRow.scaling == kProperty; }) {
    return format == StoredFormat{kIndex} || format_has<kProperty, kIndex + 1>(format);
  } else {
    return format_has<kProperty, kIndex + 1>(format);
  }
}

constexpr int code_bits(CodeType code) {
  switch (code) {
    case CodeType::F32: return 32;
    case CodeType::BF16:
    case CodeType::F16: return 16;
    case CodeType::E4M3: return 8;
    case CodeType::E2M1:
    case CodeType::Int4: return 4;
  }
  return 0;
}

/// In ranges, which cost kernels the least at run time. The host checks them against the table.
constexpr int code_bits(StoredFormat format) {
  if (format <= StoredFormat::F32) return format == StoredFormat::F32 ? 32 : 16;
  return format >= StoredFormat::FP8 && format <= StoredFormat::MXFP8 ? 8 : 4;
}

}  // namespace sluice::device
