#include "formats/format.hpp"
#include "support/expect_error.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

using testing::Each;

TensorView words(const std::vector<uint32_t>& values, const Dims& shape) {
  return TensorView::contiguous(values.data(), DType::I32, shape);
}

void expect_refusal(const MatrixView& matrix, const std::string& text) {
  EXPECT_THAT([&] { validate(matrix); }, fails_with(ErrorCode::InvalidArgument, text));
}

TEST(Matrix, NamesAreParsedBack) {
  for (const WeightFormat format : kAllFormats)
    EXPECT_EQ(parse_weight_format(name(format)), format);
  EXPECT_EQ(name(WeightFormat::FP8Block), "fp8-block");
}

TEST(Matrix, RefusalsListTheFormatsThatSuit) {
  expect_refusal({.codes = filled(DType::BF16, {1, 1}, 1), .scale_layout = ScaleLayout::Swizzled},
                 "expected row-major for bf16; only nvfp4, mxfp4");
  EXPECT_EQ(concat(FormatNames{is_plain}), "bf16, f16 or f32");
  expect_refusal({.format = WeightFormat{200}}, "expected a WeightFormat, got the value 200");
  EXPECT_THAT([] { parse_weight_format("fp4"); },
              fails_with(ErrorCode::InvalidArgument,
                         "one of bf16, f16, f32, nvfp4, mxfp4, fp8, fp8-block, mxfp8, int4,"));
}

TEST(Matrix, Fp8HasOneScaleOrOneARow) {
  MatrixView matrix{WeightFormat::FP8, filled(DType::E4M3, {3, 5}, 1.5), filled(DType::F16, {}, 2)};
  EXPECT_EQ(row_of(matrix, 2), Values(5, 3));
  for (const Dims& shape : {Dims{3}, Dims{3, 1}}) {
    matrix.scales = generate(DType::BF16, shape, [](int64_t i) { return i + 1; });
    EXPECT_EQ(row_of(matrix, 2), Values(5, 4.5));
  }
  matrix.scales = filled(DType::F32, {5}, 1);
  expect_refusal(matrix, "scales: expected one or 3");
}

TEST(Matrix, Fp8BlocksEndRagged) {
  MatrixView matrix{WeightFormat::FP8Block, filled(DType::E4M3, {130, 257}, 1)};
  for (const int64_t rows : {2, 130}) {
    const TensorView scales = generate(DType::F32, {rows, 3}, [](int64_t i) { return i; });
    for (const TensorView& form : {scales, by_columns(scales)}) {
      matrix.scales = form;
      const Values last = row_of(matrix, 129);
      EXPECT_EQ((Values{last[127], last[128], last[256]}),
                (Values{3. * rows - 3, 3. * rows - 2, 3. * rows - 1}));
      EXPECT_EQ(row_of(matrix, 127)[0], rows == 2 ? 0 : 381);
    }
  }
  matrix.scales = generate_bytes({2, 3}, [](int64_t i) { return 127 + i; });
  EXPECT_EQ(row_of(matrix, 128)[256], 32);
  matrix.scales = filled(DType::F32, {3, 5}, 1);
  expect_refusal(matrix, "expected shape [2, 3] for 128x128 blocks or [130, 3] for 1x128");
}

TEST(Matrix, SwizzledScalesLieInTilesOf128By4) {
  MatrixView matrix{
      .format = WeightFormat::MXFP8,
      .codes = filled(DType::E4M3, {34, 256}, 1),
      .scales = generate_bytes({1024}, [](int64_t i) { return i == 533 ? 128 : 127; }),
      .scale_layout = ScaleLayout::Swizzled};
  Values expected(256, 1);
  std::fill_n(expected.begin() + 5 * 32, 32, 2);
  EXPECT_EQ(row_of(matrix, 33), expected);
  EXPECT_THAT(row_of(matrix, 1), Each(1));
  matrix.scales = host_tensor(DType::U8, {34, 8});
  expect_refusal(matrix, "scales: expected swizzled e8m0[128, 8], got u8[34, 8]");
  matrix.format = WeightFormat::FP8Block;
  expect_refusal(matrix, "scale_layout: expected row-major");
}

TEST(Matrix, AwqInterleavesChannels) {
  const std::vector<uint32_t> codes = {0x75316420};
  const std::vector<uint32_t> zeros = {0x11101111};  // Channel 1 has the 0.
  const MatrixView matrix{.format = WeightFormat::INT4,
                          .codes = words(codes, {1, 1}),
                          .scales = filled(DType::F16, {1, 8}, 0.5),
                          .zeros = words(zeros, {1, 1}),
                          .group_size = 128,
                          .int4_layout = Int4Layout::AWQ};
  for (int row = 0; row < 8; ++row) {
    EXPECT_EQ(row_of(matrix, row), Values{(row - (row != 1)) * 0.5});
  }
}

TEST(Matrix, GptqV1StoresEachWordOfZerosLessOnes) {
  const std::vector<uint32_t> codes = {0x76543210, 0x76543210};
  const std::vector<uint32_t> zeros = {0x80U - 0x11111111U};
  MatrixView matrix{.format = WeightFormat::INT4,
                    .codes = words(codes, {1, 2}),
                    .scales = filled(DType::F16, {1, 2}, 1),
                    .zeros = words(zeros, {1, 1}),
                    .group_size = 8,
                    .int4_layout = Int4Layout::GPTQ};
  EXPECT_EQ(row_of(matrix, 0), (Values{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(row_of(matrix, 1)[0], -8);
  matrix.int4_layout = Int4Layout::GPTQv2;
  EXPECT_EQ(row_of(matrix, 0)[0], -15);
}

TEST(Matrix, EveryInt4LayoutGivesTheSameValues) {
  const Table code = [](int64_t row, int64_t k) { return (row * 5 + k * 3 + k / 16) % 16; };
  const Table zero = [](int64_t row, int64_t group) { return (row + group * 7) % 16; };
  const Table scale = [](int64_t row, int64_t group) { return row + group / 4. + 1; };
  std::vector<int32_t> order(40);
  for (int k = 0; k < 40; ++k) order[k] = k % 3;
  for (const Int4Layout layout : kInt4Layouts) {
    for (const int form : {0, 1, 2}) {
      MatrixView matrix = int4_matrix(layout, 24, 40, 16, code, form > 0 ? zero : Table(), scale);
      if (form == 2) matrix.group_index = host_view(order);
      ASSERT_EQ((Dims{matrix.n(), matrix.k()}), (Dims{24, 40}));
      for (int64_t i = 0; i < 24 * 40; ++i) {
        const int64_t row = i / 40;
        const int64_t group = form == 2 ? order[i % 40] : i % 40 / 16;
        ASSERT_EQ(row_of(matrix, row)[i % 40],
                  (code(row, i % 40) - (form > 0 ? zero(row, group) : 8)) * scale(row, group));
      }
    }
  }
}

TEST(Matrix, RefusesInt4PartsThatDoNotFit) {
  const Table one = [](int64_t, int64_t) { return 1; };
  MatrixView matrix = int4_matrix(Int4Layout::CompressedTensors, 9, 20, 20, one, one, one);
  EXPECT_EQ(matrix.k(), 20);
  std::vector<int32_t> order(20);
  order[19] = 1;
  matrix.group_index = host_view(order);
  expect_refusal(matrix, "group_index: expected 0 to 0, got 1 for column 19");
  matrix.zeros = matrix.zeros.slice(0, 0, 1);
  expect_refusal(matrix, "zeros: expected shape [2, 1]");
  matrix.group_size = 8;
  expect_refusal(matrix, "scales: expected shape [9, 3] for groups of 8");
  matrix.group_size = 0;
  expect_refusal(matrix, "group_size: expected 1 to 2^30");
  expect_refusal({.codes = filled(DType::BF16, {1, 1}, 0), .zeros = matrix.zeros},
                 "zeros: expected none for bf16");
}

TEST(Matrix, DequantisingRoundsItsF32ValuesOnce) {
  Random random(2);
  for (const WeightFormat format : kAllFormats) {
    const MatrixView matrix = random_stored(random, format, 64, 256);
    const Values wide = values_of(dequantize(matrix, DType::F32));
    for (const DType dtype : {DType::BF16, DType::F16}) {
      const TensorView expected =
          generate(dtype, {std::ssize(wide)}, [&](int64_t i) { return wide[i]; });
      EXPECT_TRUE(same_values(values_of(dequantize(matrix, dtype)), values_of(expected))) << format;
    }
  }
}

TEST(Matrix, SlicesKeepTheirValues) {
  Random random(1);
  for (const WeightFormat format : kAllFormats) {
    for (int trial = 0; trial < 6; ++trial) {
      const MatrixView matrix = random_stored(random, format, 300, 160);
      const int64_t end = random.pick({136, 264, 296});
      const MatrixView rows = slice_rows(matrix, 128, end);
      ASSERT_EQ(rows.n(), end - 128);
      for (const int64_t row : {int64_t{128}, end - 1}) {
        ASSERT_TRUE(same_values(row_of(rows, row - 128), row_of(matrix, row))) << format;
      }
    }
  }
  const MatrixView blocks{WeightFormat::FP8Block, filled(DType::E4M3, {9, 1}, 1),
                          filled(DType::F32, {1, 1}, 1)};
  EXPECT_THAT([&] { slice_rows(blocks, 1, 9); },
              fails_with(ErrorCode::InvalidArgument, "begin: expected a multiple of 128"));
  EXPECT_THAT([&] { slice_rows(blocks, 0, 10); }, fails_with(ErrorCode::InvalidArgument, "[0, 9]"));
}

}  // namespace
}  // namespace sluice::test
