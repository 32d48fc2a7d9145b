#include "runtime/fill_pattern.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice {
namespace {

/// From here on a double may be the rounding of another integer.
constexpr double kExactLimit = 0x1p53 - 1;

uint64_t integer_bits(DType dtype, double value, double least, double most) {
  least = std::max(least, -kExactLimit);
  most = std::min(most, kExactLimit);
  require(value >= least && value <= most && value == std::trunc(value),
          "value: expected an integer from ", static_cast<int64_t>(least), " to ",
          static_cast<int64_t>(most), " for ", dtype, ", got ", value);
  return static_cast<int64_t>(value);
}

uint64_t element_bits(DType dtype, double value) {
  const double range = std::ldexp(1, bit_width(dtype));
  switch (dtype) {
    case DType::Bool: return integer_bits(dtype, value, 0, 1);
    case DType::U8:
    case DType::U16:
    case DType::U32:
    case DType::U64: return integer_bits(dtype, value, 0, range - 1);
    case DType::I8:
    case DType::I16:
    case DType::I32:
    case DType::I64: return integer_bits(dtype, value, -range / 2, range / 2 - 1);
    default: break;
  }
  uint64_t bits = 0;
  encode(dtype, {&value, 1}, &bits);
  return bits;
}

}  // namespace

uint64_t fill_pattern(DType dtype, double value) {
  int width = bit_width(dtype);
  uint64_t pattern = element_bits(dtype, value) << (64 - width);
  for (; width < 64; width *= 2) pattern |= pattern >> width;
  return pattern;
}

}  // namespace sluice
