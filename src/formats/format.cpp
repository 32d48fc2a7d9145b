#include "formats/format.hpp"

#include <array>
#include <functional>
#include <ostream>

#include "core/fail.hpp"

namespace sluice {
namespace {

/// Whether kernels number the format as the host does, and its codes go with its scaling in a way
/// that the rest of the library knows. Code relies on this to ask about only one of the two.
constexpr bool is_supported(const FormatTraits& row, device::StoredFormat stored) {
  if (std::string_view(row.name) != device::format_traits(stored).name) return false;
  const int bits = device::code_bits(stored);
  switch (row.code) {
    case CodeType::BF16:
    case CodeType::F16: return bits == 16 && row.scaling == Scaling::None;
    case CodeType::F32: return bits == 32 && row.scaling == Scaling::None;
    case CodeType::E4M3:
      return bits == 8 && (row.scaling == Scaling::Row || row.scaling == Scaling::MX ||
                           (row.scaling == Scaling::Block && row.block == kFp8Block));
    case CodeType::E2M1: return bits == 4 && row.is_microscaled();
    case CodeType::Int4: return bits == 4 && row.scaling == Scaling::Group;
  }
  return false;
}

constexpr auto kFormatTable = [] {
  std::array<FormatTraits, kFormatCount> table{};
  for (size_t i = 0; i < kFormatCount; ++i) table[i] = device::format_traits(WeightFormat(i));
  return table;
}();

static_assert([] {
  for (size_t i = 0; i < kFormatCount; ++i) {
    if (!is_supported(kFormatTable[i], device::StoredFormat(i))) return false;
  }
  return true;
}());

}  // namespace

const FormatTraits& format_traits(WeightFormat format) {
  const auto index = static_cast<size_t>(format);
  require(index < kFormatCount, "format: expected a WeightFormat, got the value ", index);
  return kFormatTable[index];
}

std::vector<WeightFormat> weight_formats() {
  std::vector<WeightFormat> formats(kFormatCount);
  for (size_t i = 0; i < kFormatCount; ++i) formats[i] = static_cast<WeightFormat>(i);
  return formats;
}

std::string_view name(WeightFormat format) { return format_traits(format).name; }

std::ostream& operator<<(std::ostream& out, WeightFormat format) { return out << name(format); }

std::ostream& operator<<(std::ostream& out, const FormatNames& names) {
  std::vector<WeightFormat> formats = weight_formats();
  std::erase_if(formats, std::not_fn(names.test));
  for (const WeightFormat format : formats) {
    if (format != formats.front()) out << (format == formats.back() ? names.before_last : ", ");
    out << format;
  }
  return out;
}

WeightFormat parse_weight_format(std::string_view text) {
  for (const WeightFormat format : weight_formats()) {
    if (name(format) == text) return format;
  }
  fail(ErrorCode::InvalidArgument, "format: expected one of ",
       FormatNames{[](WeightFormat) { return true; }, ", "}, ", got '", text, "'");
}

bool is_plain(WeightFormat format) { return scaling(format) == Scaling::None; }

int scale_block(WeightFormat format) { return format_traits(format).block; }

DType code_dtype(WeightFormat format) {
  switch (format_traits(format).code) {
    case CodeType::BF16: return DType::BF16;
    case CodeType::F16: return DType::F16;
    case CodeType::F32: return DType::F32;
    case CodeType::E4M3: return DType::E4M3;
    case CodeType::E2M1: return DType::E2M1;
    case CodeType::Int4: return DType::I32;
  }
  __builtin_unreachable();
}

DType scale_dtype(WeightFormat format) {
  switch (scaling(format)) {
    case Scaling::None:
    case Scaling::Row:
    case Scaling::Block:
    case Scaling::Group: return DType::F32;
    case Scaling::NV: return DType::E4M3;
    case Scaling::MX: return DType::E8M0;
  }
  __builtin_unreachable();
}

}  // namespace sluice
