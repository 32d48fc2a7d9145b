#pragma once

// The host's side of the table of formats.

#include <array>

#include "core/fail.hpp"
#include "formats/format_table.cuh"
#include "sluice/formats/matrix.hpp"

namespace sluice {

using device::CodeType;
using device::FormatTraits;
using device::Scaling;

constexpr int kFp8Block = 128;

constexpr size_t kFormatCount = [] {
  uint8_t count = 0;
  while (device::format_traits(WeightFormat{count}).name != nullptr) ++count;
  return count;
}();

inline constexpr auto kFormatTable = [] {
  std::array<FormatTraits, kFormatCount> table{};
  for (size_t i = 0; i < kFormatCount; ++i) table[i] = device::format_traits(WeightFormat(i));
  return table;
}();

/// Throws InvalidArgument for a value that is no format.
inline const FormatTraits& format_traits(WeightFormat format) {
  const auto index = static_cast<size_t>(format);
  require(index < kFormatCount, "format: expected a WeightFormat, got the value ", index);
  return kFormatTable[index];
}

inline Scaling scaling(WeightFormat format) { return format_traits(format).scaling; }
/// Whole blocks, with a byte of scale each.
inline bool is_microscaled(WeightFormat format) { return format_traits(format).is_microscaled(); }
/// Integer codes in an Int4Layout, with a scale and a zero point for each group.
inline bool has_groups(WeightFormat format) { return scaling(format) == Scaling::Group; }

/// The type of a format's codes, which a view may also give as u8 if they fit a byte.
DType code_dtype(WeightFormat format);
/// The type of a format's scales: f32 for those that take several.
DType scale_dtype(WeightFormat format);

/// Prints the formats that pass a test, as "a, b or c".
struct FormatNames {
  bool (*test)(WeightFormat);
  const char* before_last = " or ";
};
std::ostream& operator<<(std::ostream& out, const FormatNames& names);

}  // namespace sluice
