#include "sluice/formats/numbers.hpp"

#include <cmath>
#include <limits>

#include "support/expect_error.hpp"

namespace sluice {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double value_of(DType dtype, uint32_t code) {
  double value = 0;
  decode(dtype, &code, {&value, 1});
  return value;
}

uint32_t code_of(DType dtype, double value) {
  uint32_t code = 0;
  encode(dtype, {&value, 1}, &code);
  return code;
}

struct Layout {
  DType dtype;
  int mantissa_bits;
  int bias;
  uint32_t largest_code;
  double largest;
  bool has_infinity;
};

class SmallFloats : public testing::TestWithParam<Layout> {
 protected:
  const Layout& layout_ = GetParam();
  const DType dtype_ = layout_.dtype;
  const uint32_t sign_ = 1U << (bit_width(dtype_) - 1);
};

TEST_P(SmallFloats, EveryFiniteCodeHasItsValueAndRoundTrips) {
  for (uint32_t code = 0; code <= layout_.largest_code; ++code) {
    const int exponent = static_cast<int>(code >> layout_.mantissa_bits);
    const double fraction = std::ldexp(code % (1 << layout_.mantissa_bits), -layout_.mantissa_bits);
    const double expected = exponent == 0 ? std::ldexp(fraction, 1 - layout_.bias)
                                          : std::ldexp(1 + fraction, exponent - layout_.bias);
    ASSERT_EQ(value_of(dtype_, code), expected) << code;
    ASSERT_EQ(value_of(dtype_, code | sign_), -expected) << code;
    ASSERT_EQ(code_of(dtype_, expected), code);
    ASSERT_EQ(code_of(dtype_, -expected), code | sign_);
  }
  EXPECT_EQ(value_of(dtype_, layout_.largest_code), layout_.largest);
}

TEST_P(SmallFloats, EveryMidpointRoundsToEven) {
  for (uint32_t code = 0; code < layout_.largest_code; ++code) {
    const double middle = (value_of(dtype_, code) + value_of(dtype_, code + 1)) / 2;
    ASSERT_EQ(code_of(dtype_, middle), code + code % 2);
    ASSERT_EQ(code_of(dtype_, std::nextafter(middle, 0)), code);
    ASSERT_EQ(code_of(dtype_, std::nextafter(middle, kInfinity)), code + 1);
  }
}

TEST_P(SmallFloats, OverflowsToInfinityOrSaturates) {
  const double top = layout_.has_infinity ? kInfinity : layout_.largest;
  for (const double value : {2 * layout_.largest, 1e300, kInfinity}) {
    EXPECT_EQ(value_of(dtype_, code_of(dtype_, value)), top);
    EXPECT_EQ(value_of(dtype_, code_of(dtype_, -value)), -top);
  }
}

TEST_P(SmallFloats, TheRemainingCodesAreNan) {
  for (uint32_t code = layout_.largest_code + (layout_.has_infinity ? 2 : 1); code < sign_;
       ++code) {
    ASSERT_TRUE(std::isnan(value_of(dtype_, code))) << code;
  }
  EXPECT_EQ(std::isnan(value_of(dtype_, code_of(dtype_, std::nan("")))), dtype_ != DType::E2M1);
}

INSTANTIATE_TEST_SUITE_P(Numbers, SmallFloats,
                         testing::Values(Layout{DType::BF16, 7, 127, 0x7F7F, 0x1.FEp127, true},
                                         Layout{DType::F16, 10, 15, 0x7BFF, 65504, true},
                                         Layout{DType::E5M2, 2, 15, 0x7B, 57344, true},
                                         Layout{DType::E4M3, 3, 7, 0x7E, 448, false},
                                         Layout{DType::E2M1, 1, 1, 7, 6, false}),
                         [](const auto& info) { return std::string(name(info.param.dtype)); });

TEST(Numbers, E8M0IsAPowerOfTwoWithNoZero) {
  for (int code = 0; code < 255; ++code) {
    ASSERT_EQ(value_of(DType::E8M0, code), std::ldexp(1, code - 127));
  }
  EXPECT_TRUE(std::isnan(value_of(DType::E8M0, 255)));
}

TEST(Numbers, TheEvenE2M1ElementIsInTheLowNibble) {
  uint8_t byte = 0;
  encode(DType::E2M1, std::array{0.5, -6.0}, &byte);
  EXPECT_EQ(byte, 0xF1);
}

TEST(Numbers, RefusesIntegers) {
  EXPECT_THAT([] { value_of(DType::I32, 0); }, test::fails_with(ErrorCode::InvalidArgument, "i32"));
}

}  // namespace
}  // namespace sluice
