#include "sluice/formats/quantize.hpp"

#include <cmath>
#include <limits>
#include <random>

#include "sluice/formats/numbers.hpp"
#include "support/expect_error.hpp"

namespace sluice {
namespace {

using test::fails_with;
using Floats = std::vector<float>;

MatrixView plain_matrix(const Floats& values, int64_t k) {
  return {.format = WeightFormat::F32,
          .codes = TensorView::contiguous(values.data(), DType::F32, {std::ssize(values) / k, k})};
}

Floats values_of(const MatrixView& matrix) {
  const TensorView tensor = dequantize(matrix, DType::F32);
  const auto* first = static_cast<const float*>(tensor.data);
  return {first, first + tensor.size()};
}

Floats random_values(size_t count, float magnitude) {
  std::mt19937 engine(count);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Floats values(count);
  for (float& value : values) value = uniform(engine) * magnitude;
  return values;
}

class Quantize : public testing::TestWithParam<WeightFormat> {
 protected:
  [[nodiscard]] Floats round_trip(const Floats& values, int64_t k) const {
    return values_of(quantize(plain_matrix(values, k), format_));
  }

  const WeightFormat format_ = GetParam();
  const int block_ = scale_block(format_);
};

TEST_P(Quantize, ErrorIsAtMostAQuarterOfTheBlocksLargestValue) {
  // The first shape is split among threads, and its rows into several chunks.
  for (const auto& [n, magnitude] :
       {std::pair{256, 1.0F}, {2, 1e-30F}, {2, 1e-37F}, {2, 1e30F}, {2, 2e38F}}) {
    const Floats values = random_values(n * 1056, magnitude);
    const Floats rounded = round_trip(values, 1056);
    for (size_t first = 0; first < values.size(); first += block_) {
      float largest = 0;
      float error = 0;
      for (size_t i = first; i < first + block_; ++i) {
        ASSERT_TRUE(std::isfinite(rounded[i]));
        largest = std::max(largest, std::abs(values[i]));
        error = std::max(error, std::abs(values[i] - rounded[i]));
      }
      ASSERT_LE(error, largest / 4) << "at " << first << " of magnitude " << magnitude;
    }
  }
}

TEST_P(Quantize, TiesGoToTheEvenCode) {
  Floats values = {6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -2.5, -5};
  Floats expected = {6, 0, 1, 1, 2, 2, 4, 4, 0, -1, -2, -4};
  values.resize(32);
  expected.resize(32);
  EXPECT_EQ(round_trip(values, 32), expected);
}

TEST_P(Quantize, ARowOfZerosHasFiniteScalesAndDecodesToZero) {
  Floats values = random_values(2 * 128, 1);
  for (const int zeros : {128, 256}) {
    std::fill_n(values.begin(), zeros, 0);
    const MatrixView matrix = quantize(plain_matrix(values, 128), format_);
    std::vector<double> scales(matrix.scales.size());
    decode(matrix.scales.dtype, matrix.scales.data, scales);
    for (const double scale : scales) EXPECT_TRUE(std::isfinite(scale) && scale > 0) << scale;
    std::vector<double> row(128, 1);
    decode_row(matrix, 0, row);
    EXPECT_THAT(row, testing::Each(0));
  }
}

TEST_P(Quantize, ExtremesStayFinite) {
  using Limits = std::numeric_limits<float>;
  const MatrixView huge = quantize(plain_matrix(Floats(32, -Limits::max()), 32), format_);
  for (const DType dtype : {DType::F32, DType::BF16}) {
    double value = 0;
    decode(dtype, dequantize(huge, dtype).data, {&value, 1});
    EXPECT_TRUE(std::isfinite(value) && value < -0.7 * Limits::max()) << value;
  }
  EXPECT_THAT(round_trip(Floats(32, Limits::denorm_min()), 32), testing::Each(0));
}

TEST_P(Quantize, EveryInputTypeAndStrideGivesTheSameBits) {
  std::vector<double> wide(3 * 40);
  Floats dense;
  for (size_t i = 0; i < wide.size(); ++i) {
    wide[i] = (static_cast<double>(i) - 60) / 8;
    if (i % 40 < 32) dense.push_back(static_cast<float>(wide[i]));
  }
  for (const auto& [format, dtype] : {std::pair{WeightFormat::BF16, DType::BF16},
                                      {WeightFormat::F16, DType::F16},
                                      {WeightFormat::F32, DType::F32}}) {
    std::vector<std::byte> memory(1 + wide.size() * 4);
    encode(dtype, wide, &memory[1]);
    const MatrixView plain{format,
                           TensorView::contiguous(&memory[1], dtype, {3, 40}).slice(1, 0, 32)};
    EXPECT_EQ(values_of(plain), dense);
    EXPECT_EQ(values_of(quantize(plain, format_)), round_trip(dense, 32));
  }
}

TEST_P(Quantize, TakesEmptyMatrices) {
  EXPECT_EQ(dequantize(quantize(plain_matrix({}, 32), format_), DType::F32).shape, (Dims{0, 32}));
}

TEST_P(Quantize, RefusesWhatItCannotRepresent) {
  Floats values(64);
  const auto run = [&](int64_t k) {
    return [&, k] { quantize(plain_matrix(values, k), format_); };
  };
  EXPECT_THAT(run(8), fails_with(ErrorCode::InvalidArgument, "expected K to be a multiple"));
  const MatrixView quantized = quantize(plain_matrix(values, 32), format_);
  EXPECT_THAT([&] { quantize(quantized, format_); },
              fails_with(ErrorCode::InvalidArgument, "expected bf16, f16 or f32"));
  values[63] = -std::numeric_limits<float>::infinity();
  EXPECT_THAT(run(32), fails_with(ErrorCode::InvalidArgument, "an infinity"));
  values[63] = std::nanf("");
  EXPECT_THAT(run(32), fails_with(ErrorCode::InvalidArgument, "a NaN"));
}

TEST_P(Quantize, EveryCodeDecodesUnderEveryScale) {
  constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  std::vector<uint8_t> codes(block_ / 2);
  for (int i = 0; i < 8; ++i) codes[i] = 2 * i | (2 * i + 1) << 4;
  for (int byte = 0; byte < 256; ++byte) {
    const MatrixView matrix{format_, TensorView::contiguous(codes.data(), DType::E2M1, {1, block_}),
                            TensorView::contiguous(&byte, DType::U8, {1, 1})};
    double scale = 0;
    decode(format_ == WeightFormat::NVFP4 ? DType::E4M3 : DType::E8M0, &byte, {&scale, 1});
    std::vector<double> exact(block_);
    decode_row(matrix, 0, exact);
    const Floats rounded = values_of(matrix);
    for (int code = 0; code < 16; ++code) {
      const double expected = (code < 8 ? scale : -scale) * kMagnitudes[code % 8];
      ASSERT_THAT(exact[code], testing::NanSensitiveDoubleNear(expected, 0)) << byte;
      ASSERT_THAT(rounded[code], testing::NanSensitiveFloatNear(expected, 0)) << byte;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, Quantize,
                         testing::Values(WeightFormat::NVFP4, WeightFormat::MXFP4),
                         testing::PrintToStringParamName());

TEST(QuantizeMxfp4, RoundsAsEncodeDoesAroundEveryBoundary) {
  for (int quarters = 1; quarters < 28; ++quarters) {
    const float middle = static_cast<float>(quarters) / 4;
    Floats values = {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 7.0F), -middle,
                     6};
    values.resize(32);
    std::array<uint8_t, 16> expected{};
    encode(DType::E2M1, std::vector<double>(values.begin(), values.end()), expected.data());
    const MatrixView matrix = quantize(plain_matrix(values, 32), WeightFormat::MXFP4);
    EXPECT_THAT(expected, testing::ElementsAreArray(static_cast<uint8_t*>(matrix.codes.data), 16))
        << middle;
  }
}

TEST(QuantizeNvfp4, AGivenMagnitudeSetsTheGlobalScaleAndSaturates) {
  const MatrixView matrix =
      quantize(plain_matrix(Floats(16, 5), 16), WeightFormat::NVFP4, {.largest_magnitude = 2});
  EXPECT_EQ(*static_cast<const float*>(matrix.global_scale.data), 1344);
  EXPECT_THAT(values_of(matrix), testing::Each(testing::FloatEq(2)));
}

}  // namespace
}  // namespace sluice
