#include "sluice/formats/numbers.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/fail.hpp"

namespace sluice {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

enum class TopCodes { InfinityAndNan, Nan, Finite };

/// A sign-magnitude binary float of at most 16 bits.
template <int kExponentBits, int kMantissaBits, TopCodes kTop>
struct SmallFloat {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kMinExponent = 2 - (1 << (kExponentBits - 1));
  static constexpr uint32_t kSign = 1U << (kBits - 1);
  static constexpr uint32_t kOne = 1U << kMantissaBits;
  static constexpr uint32_t kLargest = kTop == TopCodes::InfinityAndNan ? kSign - kOne - 1
                                       : kTop == TopCodes::Nan          ? kSign - 2
                                                                        : kSign - 1;
  static constexpr uint32_t kOverflow = kLargest + (kTop == TopCodes::InfinityAndNan ? 1 : 0);

  static double value(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    const int binade = std::max(static_cast<int>(magnitude >> kMantissaBits) - 1, 0);
    double result =
        (magnitude - binade * kOne) * power_of_two(kMinExponent + binade - kMantissaBits);
    if (magnitude > kLargest) result = magnitude == kOverflow ? kInfinity : kNan;
    return (code & kSign) != 0 ? -result : result;
  }

  static uint32_t code(double value) {
    if (std::isnan(value)) return kTop == TopCodes::Finite ? 0 : kSign - 1;
    const double magnitude = std::min(std::abs(value), 0x1p200);
    const int exponent =
        std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, kMinExponent);
    // Adding 2^52 rounds to an integer, ties to even, and leaves it in the low bits.
    const double steps = magnitude * power_of_two(kMantissaBits - exponent) + 0x1p52;
    const uint32_t rounded =
        (exponent - kMinExponent) * kOne + static_cast<uint32_t>(std::bit_cast<uint64_t>(steps));
    return std::min(rounded, kOverflow) | (std::signbit(value) ? kSign : 0);
  }

  static void decode(const uint8_t* bytes, std::span<double> values) {
    static const auto kByteValues = [] {
      std::array<double, 256> table{};
      for (uint32_t code = 0; code < table.size(); ++code) table[code] = value(code);
      return table;
    }();
    for (size_t i = 0; i < values.size(); ++i) {
      if constexpr (kBits == 4) values[i] = kByteValues[(bytes[i / 2] >> (i % 2 * 4)) & 15];
      if constexpr (kBits == 8) values[i] = kByteValues[bytes[i]];
      if constexpr (kBits == 16) values[i] = value(bytes[2 * i] | bytes[2 * i + 1] << 8);
    }
  }

  static void encode(std::span<const double> values, uint8_t* bytes) {
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t bits = code(values[i]);
      if constexpr (kBits == 4) {
        bytes[i / 2] = i % 2 == 0 ? bits : bytes[i / 2] | bits << 4;
      } else {
        std::memcpy(bytes + i * (kBits / 8), &bits, kBits / 8);
      }
    }
  }
};

template <class T>
struct NativeFloat {
  static void decode(const uint8_t* bytes, std::span<double> values) {
    for (size_t i = 0; i < values.size(); ++i) {
      T element;
      std::memcpy(&element, bytes + i * sizeof(T), sizeof(T));
      values[i] = element;
    }
  }

  static void encode(std::span<const double> values, uint8_t* bytes) {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto element = static_cast<T>(values[i]);
      std::memcpy(bytes + i * sizeof(T), &element, sizeof(T));
    }
  }
};

template <class Visitor>
void visit_float(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::BF16: return visit(SmallFloat<8, 7, TopCodes::InfinityAndNan>{});
    case DType::F16: return visit(SmallFloat<5, 10, TopCodes::InfinityAndNan>{});
    case DType::E5M2: return visit(SmallFloat<5, 2, TopCodes::InfinityAndNan>{});
    case DType::E4M3: return visit(SmallFloat<4, 3, TopCodes::Nan>{});
    case DType::E2M1: return visit(SmallFloat<2, 1, TopCodes::Finite>{});
    case DType::F32: return visit(NativeFloat<float>{});
    case DType::F64: return visit(NativeFloat<double>{});
    default:
      fail(ErrorCode::InvalidArgument, "dtype: expected a signed floating-point type, got ", dtype);
  }
}

}  // namespace

void decode(DType dtype, const void* elements, std::span<double> values) {
  const auto* bytes = static_cast<const uint8_t*>(elements);
  if (dtype == DType::E8M0) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = bytes[i] == 255 ? kNan : power_of_two(bytes[i] - 127);
    }
    return;
  }
  visit_float(dtype, [&](auto type) { type.decode(bytes, values); });
}

void encode(DType dtype, std::span<const double> values, void* elements) {
  visit_float(dtype, [&](auto type) { type.encode(values, static_cast<uint8_t*>(elements)); });
}

}  // namespace sluice
