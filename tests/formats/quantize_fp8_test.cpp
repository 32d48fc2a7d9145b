#include <cmath>

#include "support/expect_error.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

using testing::Each;

MatrixView plain(const Values& values, int64_t k) {
  return {WeightFormat::F32,
          generate(DType::F32, {std::ssize(values) / k, k}, [&](int64_t i) { return values[i]; })};
}

TEST(QuantizeFp8, RoundsAsEncodeDoesAroundEveryBoundary) {
  const Values codes =
      values_of(generate_bytes({127}, [](int64_t i) { return i; }).reinterpret(DType::E4M3, {127}));
  Values values = {-0.0, 1e-44, 500, -3e38};
  for (size_t i = 1; i < codes.size(); ++i) {
    const auto middle = static_cast<float>((codes[i - 1] + codes[i]) / 2);
    values.insert(values.end(), {std::nextafter(middle, 0.0F), middle, -middle,
                                 std::nextafter(middle, 500.0F), codes[i]});
  }
  const MatrixView matrix = quantize(plain(values, std::ssize(values)), WeightFormat::FP8,
                                     {.largest_magnitude = 448, .span = ScaleSpan::Tensor});
  EXPECT_EQ(bytes_of(matrix.codes), bytes_of(generate(DType::E4M3, {std::ssize(values)},
                                                      [&](int64_t i) { return values[i]; })));
}

TEST(QuantizeFp8, EachScaleIsItsLargestValueOver448) {
  Values values(130 * 600, 448);
  values[129 * 600 + 599] = -896;
  values[600 + 128] = 1344;
  const auto scales = [&](WeightFormat format, ScaleSpan span) {
    return values_of(quantize(plain(values, 600), format, {.span = span}).scales);
  };
  EXPECT_EQ(scales(WeightFormat::FP8, ScaleSpan::Tensor), Values{3});
  EXPECT_EQ(scales(WeightFormat::FP8Block, ScaleSpan::Block),
            (Values{1, 3, 1, 1, 1, 1, 1, 1, 1, 2}));
  for (const auto& [format, columns] :
       {std::pair{WeightFormat::FP8, 1}, {WeightFormat::FP8Block, 5}}) {
    Values expected(130 * columns, 1);
    expected[columns + columns / 5] = 3;
    expected.back() = 2;
    EXPECT_EQ(scales(format, ScaleSpan::Row), expected);
  }
}

TEST(QuantizeFp8, ScalesRoundUp) {
  const MatrixView input = plain({448, 448.5, 1e-9, 3e38}, 1);
  const auto scales = [&](const QuantizeOptions& options) {
    return values_of(quantize(input, WeightFormat::FP8, options).scales);
  };
  EXPECT_EQ(scales({.power_of_two = true}), (Values{1, 2, 0x1p-38, 0x1p119}));
  EXPECT_EQ(scales({.scale_dtype = DType::BF16})[1], 1 + 0x1p-7);
  EXPECT_EQ(scales({.scale_dtype = DType::F16}), (Values{1, 1 + 0x1p-9, 0x1p-24, 0x1p15}));
}

TEST(QuantizeFp8, ErrorIsASixteenthOfEachValueAtAnyMagnitude) {
  Random random(1);
  for (const WeightFormat format :
       {WeightFormat::FP8, WeightFormat::FP8Block, WeightFormat::MXFP8}) {
    for (const double magnitude : {1e-36, 1.0, 1e35}) {
      Values values(3 * 608);
      for (double& value : values)
        value = static_cast<float>(random.between(-999, 999) * magnitude);
      const Values rounded =
          values_of(dequantize(quantize(plain(values, 608), format), DType::F32));
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_LE(std::abs(rounded[i] - values[i]), std::abs(values[i]) / 16) << format;
      }
    }
    const MatrixView huge = quantize(plain(Values(32, 3.4e38), 32), format);
    EXPECT_THAT(values_of(dequantize(huge, DType::BF16)), Each(0x1.Cp127));
  }
}

TEST(QuantizeFp8, RefusesOptionsOfOtherFormats) {
  const auto refuses = [](WeightFormat format, const QuantizeOptions& options, const char* text) {
    EXPECT_THAT([&] { quantize(plain(Values(32), 32), format, options); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses(WeightFormat::INT4, {}, "format: expected nvfp4, mxfp4, fp8, fp8-block or mxfp8");
  refuses(WeightFormat::FP8, {.span = ScaleSpan::Block}, "span: expected Row or Tensor");
  refuses(WeightFormat::MXFP8, {.span = ScaleSpan::Tensor}, "span: expected Row for mxfp8");
  refuses(WeightFormat::FP8, {.scale_layout = ScaleLayout::Swizzled}, "scale_layout");
  refuses(WeightFormat::NVFP4, {.power_of_two = true}, "power_of_two");
  refuses(WeightFormat::MXFP8, {.scale_dtype = DType::F16}, "scale_dtype");
}

}  // namespace
}  // namespace sluice::test
