#include "formats/format.hpp"

#include <algorithm>
#include <functional>
#include <ostream>

namespace sluice {
namespace {

/// Whether the library knows these codes with this scaling. Other code relies on this list to ask
/// about only one of the two, so a new pair needs a look at every use of either.
constexpr bool is_supported(const FormatTraits& row) {
  switch (row.code) {
    case CodeType::BF16:
    case CodeType::F16:
    case CodeType::F32: return row.scaling == Scaling::None;
    case CodeType::E4M3:
      return row.scaling == Scaling::Row || row.scaling == Scaling::MX ||
             (row.scaling == Scaling::Block && row.block == kFp8Block);
    case CodeType::E2M1:  // Plans take E2M1 inputs to have a global scale.
      return row.scaling == Scaling::NV || (row.scaling == Scaling::MX && !row.takes_own_input);
    case CodeType::Int4: return row.scaling == Scaling::Group;
  }
  return false;
}
static_assert(std::ranges::all_of(kFormatTable, is_supported), "A new pair of codes and scaling");

constexpr bool kernels_agree(const FormatTraits& row) {
  const auto stored = device::StoredFormat(&row - kFormatTable.data());
  return std::string_view(row.name) == device::format_traits(stored).name &&
         device::code_bits(row.code) == device::code_bits(stored);
}
static_assert(std::ranges::all_of(kFormatTable, kernels_agree),
              "StoredFormat must be in WeightFormat's order, and code_bits() must cover it");

}  // namespace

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
