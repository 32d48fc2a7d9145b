// What a LinearPlan computes.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "ops/linear_fixture.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::NanSensitiveDoubleEq;
using testing::Pointwise;
using LinearValues = OnEveryPath;
SLUICE_ON_EVERY_PATH(LinearValues);

constexpr WeightFormat kFp4Formats[] = {WeightFormat::NVFP4, WeightFormat::MXFP4};
constexpr DType kActivations[] = {DType::BF16, DType::F16};
constexpr uint8_t kTwoOnes = 0x22;

MatrixView uniform_matrix(WeightFormat format, int64_t n, int64_t k, uint8_t codes, uint8_t scale) {
  return {.format = format,
          .codes = generate_bytes({n, k / 2}, [&](int64_t) { return codes; }),
          .scales = generate_bytes({n, k / scale_block(format)}, [&](int64_t) { return scale; })};
}

TensorView identity(DType dtype, int64_t size) {
  return generate(dtype, {size, size}, [&](int64_t i) { return i / size == i % size; });
}

TEST_P(LinearValues, SubnormalScalesCount) {
  for (const DType type : kActivations) {
    const MatrixView matrix = uniform_matrix(WeightFormat::NVFP4, 16, 128, kTwoOnes, 0x01);
    EXPECT_THAT(values_of(multiply(filled(type, {1, 128}, 1), matrix)), Each(0.25));
  }
}

TEST_P(LinearValues, EveryCodeWithEveryScaleByteIsExact) {
  for (const WeightFormat format : kFp4Formats) {
    // Channel c has scale byte c, and code k % 16 at k.
    const MatrixView matrix{
        .format = format,
        .codes = generate_bytes({256, 16}, [](int64_t i) { return i % 8 * 0x22 + 0x10; }),
        .scales = generate_bytes({256, 32 / scale_block(format)},
                                 [&](int64_t i) { return i * scale_block(format) / 32; })};
    Values expected(32 * 256);
    Values row(32);
    for (int channel = 0; channel < 256; ++channel) {
      decode_row(matrix, channel, row);
      for (int k = 0; k < 32; ++k) expected[k * 256 + channel] = row[k];
    }
    expected = values_of(generate(DType::F32, {32, 256}, [&](int64_t i) { return expected[i]; }));
    for (const DType type : kActivations) {
      const TensorView output = multiply(identity(type, 32), matrix, {.output = DType::F32});
      EXPECT_THAT(values_of(output), Pointwise(NanSensitiveDoubleEq(), expected))
          << format << " by " << type;
    }
  }
}

TEST_P(LinearValues, ScalesOfOneChannelMayLieAnyDistanceApart) {
  Random random(1);
  for (const DType type : kActivations) {
    for (const int spread : {10, 17, 18, 40, 41, 254}) {
      // Each row of the input picks one weight, so a small one cannot hide behind a large one.
      MatrixView matrix = random_matrix(random, WeightFormat::MXFP4, 40, 96);
      matrix.scales = generate_bytes({40, 3}, [&](int64_t i) {
        return i / 3 % 4 == 0 ? 127 : 127 - spread / 2 + (i + i / 3) % 3 * spread / 2;
      });
      const Values output = values_of(multiply(identity(type, 96), matrix, {.output = DType::F32}));
      Values row(96);
      for (int channel = 0; channel < 40; ++channel) {
        decode_row(matrix, channel, row);
        row = values_of(generate(DType::F32, {96}, [&](int64_t k) { return row[k]; }));
        for (int k = 0; k < 96; ++k) {
          ASSERT_EQ(output[k * 40 + channel], row[k]) << type << ", spread " << spread;
        }
      }
    }
  }
}

TEST_P(LinearValues, AnyBytesStayWithinTheBound) {
  Random random(2);
  for (const WeightFormat format : kFp4Formats) {
    for (const DType type : kActivations) {
      MatrixView matrix = random_matrix(random, format, 70, 192);
      matrix.scales =
          generate_bytes(matrix.scales.shape, [&](int64_t) { return random.between(0, 255); });
      for (const double global : {1.0, -0.5, 0.0}) {
        matrix.global_scale = filled(DType::F32, {}, global);
        matrix.global_scale_rule = GlobalScaleRule::Multiply;
        expect_right(random.normal(type, {5, 192}), matrix,
                     {.bias = random.normal(type, {70}), .output = DType::F32});
      }
    }
  }
}

TEST_P(LinearValues, RandomShapesStayWithinTheBound) {
  const bool on_host = stream().device().is_host();
  for (int seed = 0; seed < (on_host ? 8 : 40); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const WeightFormat format = random.pick({WeightFormat::NVFP4, WeightFormat::MXFP4});
    const DType type = random.pick({DType::BF16, DType::F16});
    const int64_t n = random.between(1, on_host ? 60 : random.pick({20, 300, 3000}));
    const int64_t k = scale_block(format) * random.between(1, on_host ? 9 : random.pick({5, 90}));
    const int64_t max_rows = random.between(1, on_host ? 9 : random.pick({8, 40, 300}));
    const MatrixView matrix = random_matrix(random, format, n, k);
    Call call{.output = random.pick({type, DType::F32}), .max_rows = max_rows};
    for (const int64_t rows : {int64_t{1}, random.between(1, max_rows), max_rows}) {
      call.bias =
          random.coin() ? random.normal(random.pick({type, DType::F32}), {n}) : TensorView{};
      call.input_gap = 8 * random.between(0, 2);
      call.output_gap = random.between(0, 2);
      call.output_offset = random.between(0, 1);
      expect_right(random.normal(type, {rows, k}), matrix, call);
    }
  }
}

// Small integers add up exactly in any order, so one lost or doubled term shows at any K.
TEST_P(LinearValues, IntegerSumsAreExactAtEveryRowCount) {
  const bool on_host = stream().device().is_host();
  const int64_t n = on_host ? 8 : 200;
  const int64_t k = 2880;
  Random random(3);
  MatrixView matrix = uniform_matrix(WeightFormat::NVFP4, n, k, 0, 0x40);
  matrix.codes = random_matrix(random, WeightFormat::NVFP4, n, k).codes;
  const int64_t most = on_host ? 40 : 700;
  const TensorView input =
      generate(DType::BF16, {most, k}, [&](int64_t) { return random.between(-3, 3); });
  const Stream host = Context::host().create_stream();
  const PackedWeight plain = pack(host, matrix);
  const TensorView exact = host_tensor(DType::F32, {most, n});
  LinearPlan(host, {.weight = plain.spec(), .max_rows = most, .output = DType::F32})
      .execute(host, {.input = input, .weight = plain, .output = exact});
  for (int64_t rows = 1; rows <= most; rows += rows < 18 ? 1 : rows < 130 ? 7 : 57) {
    const TensorView output =
        multiply(input.slice(0, 0, rows), matrix, {.output = DType::F32, .max_rows = most});
    ASSERT_TRUE(values_of(output) == values_of(exact.slice(0, 0, rows))) << rows << " rows";
  }
}

TEST_P(LinearValues, ARowOfNanOrInfinityStaysInItsRow) {
  Random random(4);
  const MatrixView matrix = random_matrix(random, WeightFormat::NVFP4, 33, 80);
  for (const double bad : {std::nan(""), std::numeric_limits<double>::infinity()}) {
    const TensorView input =
        generate(DType::BF16, {5, 80}, [&](int64_t i) { return i == 2 * 80 + 7 ? bad : 1; });
    expect_right(input, matrix);
  }
}

TEST_P(LinearValues, ExtremeInputsStayWithinTheBound) {
  Random random(5);
  for (const WeightFormat format : kFp4Formats) {
    const MatrixView matrix = random_matrix(random, format, 24, 64);
    for (const auto& [type, magnitude] : {std::pair{DType::BF16, 0x1p100},
                                          {DType::BF16, 0x1p-130},
                                          {DType::F16, 60000.0},
                                          {DType::F16, 0x1p-24}}) {
      const double size = magnitude;
      const TensorView input =
          generate(type, {3, 64}, [&](int64_t) { return size * random.between(-1, 1); });
      expect_right(input, matrix);
      expect_right(input, matrix, {.output = DType::F32});
    }
  }
}

// Small, so that it can run under compute-sanitizer.
TEST_P(LinearValues, EachEngineAtRaggedEdges) {
  Random random(6);
  const MatrixView matrix = random_matrix(random, WeightFormat::NVFP4, 75, 1040);
  for (const int64_t rows : {1, 7, 13, 50, 300}) {
    expect_right(random.normal(DType::BF16, {rows, 1040}), matrix,
                 {.bias = random.normal(DType::BF16, {75}), .max_rows = 300});
  }
}

TEST(LinearBound, RejectsAnOutputThatIsOffByOneTerm) {
  const MatrixView matrix = uniform_matrix(WeightFormat::MXFP4, 2, 64, kTwoOnes, 127);
  const auto share = [&](double value) {
    return check_linear({.input = filled(DType::BF16, {1, 64}, 1),
                         .weight = matrix,
                         .output = filled(DType::BF16, {1, 2}, value)})
        .worst_share_of_bound;
  };
  EXPECT_EQ(share(64), 0);
  EXPECT_GT(share(63), 1);
  EXPECT_GT(share(std::nan("")), 1);
  EXPECT_GT(share(std::numeric_limits<double>::infinity()), 1);
}

}  // namespace
}  // namespace sluice::test
