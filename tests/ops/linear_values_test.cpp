// What a LinearPlan makes of particular codes, scales and inputs.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "formats/matrix_parts.hpp"
#include "ops/linear_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::Pointwise;

constexpr DType kActivations[] = {DType::BF16, DType::F16};
constexpr uint8_t kTwoOnes = 0x22;
constexpr Call kInF32{.output = DType::F32};

TensorView same_bytes(const Dims& shape, uint8_t byte) {
  return generate_bytes(shape, [&](int64_t) { return byte; });
}

MatrixView fp4_ones(WeightFormat format, int64_t n, int64_t k, uint8_t scale) {
  return {format, same_bytes({n, k / 2}, kTwoOnes),
          same_bytes({n, k / scale_block(format)}, scale)};
}

class LinearValues : public OnEveryPath {
 protected:
  /// Each row of the input picks one weight, so a small one cannot hide behind a large one.
  void expect_exact_weights(const MatrixView& matrix) const {
    const int64_t k = matrix.k();
    for (const DType type : kActivations) {
      const TensorView identity = generate(type, {k, k}, [&](int64_t i) { return i / k == i % k; });
      const Values output = values_of(multiply({.input = identity, .weights = {matrix}}, kInF32));
      Values row(k);
      for (int64_t channel = 0; channel < matrix.n(); ++channel) {
        decode_row(matrix, channel, row);
        const bool has_nan =
            std::any_of(row.begin(), row.end(), [](double x) { return std::isnan(x); });
        row =
            values_of(generate(DType::F32, {k}, [&](int64_t i) { return has_nan ? NAN : row[i]; }));
        for (int64_t i = 0; i < k; ++i) {
          ASSERT_THAT(output[i * matrix.n() + channel], testing::NanSensitiveDoubleEq(row[i]))
              << Pairing{matrix.format, type} << " at [" << channel << ", " << i << "]";
        }
      }
    }
  }

  Random random{1};
};
SLUICE_ON_EVERY_PATH(LinearValues);

TEST_P(LinearValues, SubnormalScalesCount) {
  for (const DType type : kActivations) {
    const LinearResult product{.input = filled(type, {1, 128}, 1),
                               .weights = {fp4_ones(NVFP4, 16, 128, 0x01)}};
    EXPECT_THAT(values_of(multiply(product)), Each(0.25));
  }
}

TEST_P(LinearValues, BlockwiseOnesGiveK) {
  const auto ones = [](int64_t rows, int64_t scale_rows) {
    return MatrixView{FP8Block, same_bytes({rows, 128}, 0x38),
                      filled(DType::F32, {scale_rows, 1}, 1)};
  };
  for (const int64_t rows : {1, 128}) {
    EXPECT_THAT(
        values_of(multiply({.quantized_input = ones(rows, rows), .weights = {ones(128, 1)}})),
        Each(128));
  }
}

TEST_P(LinearValues, EveryCodeWithEveryScaleByteIsExact) {
  for (const WeightFormat format : {NVFP4, MXFP4, MXFP8}) {
    // Channel c has scale byte c, and each code but NaN.
    const int64_t k = format == MXFP8 ? 256 : 32;
    expect_exact_weights(
        {format,
         format == MXFP8
             ? generate_bytes({256, k}, [](int64_t i) { return i % 128 == 127 ? 0 : i; })
             : generate_bytes({256, k / 2}, [](int64_t i) { return i % 8 * 0x22 + 0x10; }),
         generate_bytes({256, k / scale_block(format)},
                        [&](int64_t i) { return i * scale_block(format) / k; })});
  }
}

TEST_P(LinearValues, EveryFp8CodeUnderAFloatScaleIsExact) {
  const TensorView codes =
      generate_bytes({16, 256}, [](int64_t i) { return i % 128 == 127 && i > 255 ? 0 : i; });
  const Values scales{1, -4, 0, 0x1p-20, 0x1p40, 0.5, NAN, 2};
  for (const WeightFormat format : {FP8, FP8Block}) {
    const Dims shape{16, format == FP8 ? 1 : 2};
    expect_exact_weights({format, codes, generate(DType::F32, shape, [&](int64_t i) {
                            return scales[i / shape[1] % 8] * (1 + i % shape[1]);
                          })});
  }
}

TEST_P(LinearValues, EveryInt4CodeWithEveryZeroIsExact) {
  for (const int64_t group : {16, 32, 128}) {
    MatrixView matrix{.format = INT4, .group_size = group};
    const int64_t groups = 256 / group;
    matrix.codes = generate_bytes({32, 128}, [](int64_t i) {
                     return i % 8 * 0x22 + 0x10;
                   }).reinterpret(DType::I32, {32, 32});
    matrix.zeros = generate_bytes({4, 4 * groups}, [](int64_t i) {
                     return i * 0x22 % 255 + 0x10;
                   }).reinterpret(DType::I32, {4, groups});
    matrix.scales = generate(DType::F16, {32, groups}, [&](int64_t) {
      return random.pick({0.5, -2.0, 0.0, 0x1p-14, 64.0});
    });
    expect_exact_weights(matrix);
  }
}

TEST_P(LinearValues, AnAwqZeroOfZeroLeavesItsNeighbours) {
  MatrixView matrix{.format = INT4,
                    .scales = filled(DType::F16, {1, 8}, 0.5),
                    .group_size = 16,
                    .int4_layout = Int4Layout::AWQ};
  matrix.codes = same_bytes({16, 4}, 0x33).reinterpret(DType::I32, {16, 1});
  matrix.zeros = generate_bytes({4}, [](int64_t i) {
                   return i == 0 ? 0x10 : 0x11;
                 }).reinterpret(DType::I32, {1, 1});
  const TensorView first = generate(DType::F16, {1, 16}, [](int64_t i) { return i == 0; });
  EXPECT_THAT(values_of(multiply({.input = first, .weights = {matrix}})),
              ElementsAre(1.5, 1, 1, 1, 1, 1, 1, 1));
}

TEST_P(LinearValues, GptqWithActOrderIsExact) {
  constexpr int64_t kK = 200;
  std::vector<int32_t> groups(kK);
  for (int64_t k = 0; k < kK; ++k) groups[k * 37 % kK] = static_cast<int32_t>(k / 32);
  const auto words = [&](int64_t rows, int64_t columns) {
    return generate_bytes({rows, 4 * columns}, [&](int64_t) { return random.between(0, 255); })
        .reinterpret(DType::I32, {rows, columns});
  };
  expect_exact_weights({.format = INT4,
                        .codes = words(kK / 8, 24),
                        .scales = generate(DType::F16, {7, 24},
                                           [&](int64_t) {
                                             return random.pick({0.25, 1.0, 8.0});
                                           }),
                        .zeros = words(7, 3),
                        .group_index = TensorView::contiguous(groups.data(), DType::I32, {kK}),
                        .group_size = 32,
                        .int4_layout = Int4Layout::GPTQ});
}

TEST_P(LinearValues, ScalesOfOneChannelMayLieAnyDistanceApart) {
  for (const WeightFormat format : {MXFP4, MXFP8}) {
    for (const int spread : {10, 17, 18, 40, 41, 220}) {
      MatrixView matrix = random_matrix(random, format, 41, 96);
      matrix.scales = generate_bytes({41, 3}, [&](int64_t i) {
        return i / 3 % 5 < 3 ? 127 : 127 - spread / 2 + (i + i / 3) % 3 * spread / 2;
      });
      expect_exact_weights(matrix);
    }
  }
}

TEST_P(LinearValues, WideChannelsGetTheWholeEpilogue) {
  MatrixView matrix = random_matrix(random, MXFP4, 40, 96);
  matrix.scales = generate_bytes({40, 3}, [](int64_t i) { return i % 7 == 0 ? 3 : 125; });
  for (const Gating gating : {Gating::None, Gating::Halves}) {
    expect_right({.input = random.normal(DType::BF16, {5, 96}),
                  .weights = {matrix},
                  .gating = gating,
                  .bias = random.normal(DType::BF16, {40}),
                  .residual = random.normal(DType::F32, {5, gating == Gating::None ? 40 : 20}),
                  .alpha = -0.5,
                  .beta = 2},
                 {.output = DType::F32, .in_place = true});
  }
}

TEST_P(LinearValues, AnyScaleBytesStayWithinTheBound) {
  for (const WeightFormat format : {NVFP4, MXFP4, MXFP8}) {
    for (const DType type : kActivations) {
      MatrixView matrix = random_matrix(random, format, 70, 192);
      matrix.scales =
          generate_bytes(matrix.scales.shape, [&](int64_t) { return random.between(0, 255); });
      for (const double global : {1.0, -0.5, 0.0}) {
        matrix.global_scale = filled(DType::F32, {}, global);
        expect_right({.input = random.normal(type, {5, 192}),
                      .weights = {matrix},
                      .bias = random.normal(type, {70})},
                     kInF32);
        matrix.global_scale_rule = GlobalScaleRule::Multiply;
      }
    }
  }
}

TEST_P(LinearValues, PaddingOfSwizzledScalesIsNotRead) {
  const auto swizzled = [](MatrixView matrix) {
    const TensorView rows = matrix.scales;
    matrix.scales = same_bytes(swizzled_shape(rows.shape[0], rows.shape[1]), 0x7F);
    matrix.scale_layout = ScaleLayout::Swizzled;
    const ScaleGrid grid = scale_grid(matrix);
    for (int64_t i = 0; i < rows.size(); ++i) {
      static_cast<uint8_t*>(matrix.scales.data)[grid.offset(i / grid.columns, i % grid.columns)] =
          static_cast<uint8_t*>(rows.data)[i];
    }
    return matrix;
  };
  for (const int64_t rows : {1, 32}) {
    const MatrixView input = random_matrix(random, NVFP4, rows, 80);
    const MatrixView weight = random_matrix(random, NVFP4, 130, 80);
    LinearResult product{.quantized_input = input, .weights = {weight}};
    product.output = multiply({.quantized_input = swizzled(input), .weights = {swizzled(weight)}});
    expect_within_bound(product);
    EXPECT_EQ(bytes_of(product.output), bytes_of(multiply(product)));
  }
}

TEST_P(LinearValues, GateFunctionsHaveTheirKnownValues) {
  // Gates 1, -1 and 9, with partners 2, 2 and -9.
  const Values rows{1, -1, 9, 2, 2, -9};
  LinearResult product{
      .input = filled(DType::BF16, {1, 1}, 1),
      .weights = {{.codes = generate(DType::BF16, {6, 1}, [&](int64_t i) { return rows[i]; })}},
      .gating = Gating::Halves};
  for (const auto& [function, expected] :
       {std::pair{GateFunction::SwiGLU, Values{1.462117, -0.537883, -80.990005}},
        {GateFunction::GeGLU, {1.682689, -0.317311, -81}},
        {GateFunction::GeGLUTanh, {1.682384, -0.317616, -81}},
        {GateFunction::ClampedSwiGLU, {2.537387, -0.462613, -41.999719}}}) {
    product.gate.function = function;
    EXPECT_THAT(values_of(multiply(product, kInF32)), Pointwise(DoubleNear(2e-5), expected));
  }
}

TEST_P(LinearValues, ReLU2AndASoftCapComeAfterTheBiasAndBeforeTheResidual) {
  const Values rows{2, -3, 0, 999, -1001, NAN};
  LinearResult product{
      .input = filled(DType::F32, {1, 1}, 1),
      .weights = {{F32, generate(DType::F32, {6, 1}, [&](int64_t i) { return rows[i]; })}},
      .gate = {GateFunction::ReLU2},
      .bias = filled(DType::F32, {6}, 1),
      .residual = filled(DType::F32, {1, 6}, 10)};
  const auto near = testing::NanSensitiveDoubleNear(2e-5);
  EXPECT_THAT(values_of(multiply(product)), Pointwise(near, Values{19, 10, 11, 1000010, 10, NAN}));
  product.gate = {};
  product.soft_cap = 2;
  EXPECT_THAT(values_of(multiply(product)),
              Pointwise(near, Values{11.810297, 8.476812, 10.924234, 12, 8, NAN}));
}

TEST_P(LinearValues, ReLU2AndASoftCapHoldWhereCublasLtWouldServeAndInWideChannels) {
  LinearResult plain{.input = random.normal(DType::BF16, {130, 64}),
                     .weights = {random_matrix(random, BF16, 64, 64)}};
  LinearResult wide{.input = plain.input.slice(0, 0, 3),
                    .weights = {random_matrix(random, MXFP4, 16, 64)}};
  wide.weights[0].scales = generate_bytes({16, 2}, [](int64_t i) { return i % 2 == 0 ? 125 : 1; });
  for (LinearResult product : {plain, wide}) {
    product.gate = {GateFunction::ReLU2};
    expect_right(product);
    product.gate = {};
    product.soft_cap = 5;
    expect_right(product, kInF32);
  }
}

TEST_P(LinearValues, AnEpilogueThatDoesNotSuitTheWeightIsRefused) {
  const auto plan = [&](Gating gating, std::optional<Gate> gate, float soft_cap) {
    return [=, this] {
      LinearPlan(stream(), {.weight = {BF16, 8, 8, DType::BF16, gating},
                            .max_rows = 1,
                            .gate = gate,
                            .soft_cap = soft_cap});
    };
  };
  const Gate relu2{GateFunction::ReLU2};
  EXPECT_THAT(plan(Gating::Halves, relu2, 0), refuses("gate: expected a function of two values"));
  EXPECT_THAT(plan(Gating::Halves, {}, 30),
              refuses("soft_cap: expected 0 beside gating or a gate"));
  EXPECT_THAT(plan(Gating::None, relu2, 30),
              refuses("soft_cap: expected 0 beside gating or a gate"));
  EXPECT_THAT(plan(Gating::None, {}, -1), refuses("soft_cap: expected 2^-40 to 2^40, got -1"));
}

TEST_P(LinearValues, ABetaOfZeroDoesNotReadTheResidual) {
  const LinearResult product{.input = filled(DType::BF16, {1, 32}, 1),
                             .weights = {fp4_ones(MXFP4, 4, 32, 127)},
                             .residual = filled(DType::BF16, {1, 4}, NAN),
                             .beta = 0};
  EXPECT_THAT(values_of(multiply(product)), Each(32));
}

TEST_P(LinearValues, ARowOfNanOrInfinityStaysInItsRow) {
  for (const double bad : {std::nan(""), std::numeric_limits<double>::infinity()}) {
    const auto value = [&](int64_t i) { return i == 2 * 80 + 7 ? bad : 1; };
    for (const WeightFormat format : {NVFP4, INT4, BF16}) {
      expect_right({.input = generate(DType::BF16, {5, 80}, value),
                    .weights = {random_matrix(random, format, 33, 80)}});
    }
    expect_right({.quantized_input = {FP8, generate(DType::E4M3, {5, 80}, value),
                                      filled(DType::F32, {1}, 1)},
                  .weights = {random_matrix(random, FP8, 33, 80)}});
  }
}

TEST_P(LinearValues, ExtremeInputsStayWithinTheBound) {
  for (const WeightFormat format : {NVFP4, MXFP4, INT4, MXFP8, FP8Block}) {
    const MatrixView matrix = random_matrix(random, format, 24, 64);
    for (const auto& extreme : {std::pair{DType::BF16, 0x1p100},
                                {DType::BF16, 0x1p-130},
                                {DType::F16, 60000.0},
                                {DType::F16, 0x1p-24}}) {
      const TensorView input = generate(
          extreme.first, {3, 64}, [&](int64_t) { return extreme.second * random.between(-1, 1); });
      expect_right({.input = input, .weights = {matrix}});
      expect_right({.input = input, .weights = {matrix}}, kInF32);
    }
  }
}

// With aligned operands and many rows, the tuned path is cuBLASLt.
TEST_P(LinearValues, LargePlainProductsGetTheWholeEpilogue) {
  for (const WeightFormat format : {BF16, F16, F32, FP8, FP8Block}) {
    for (const bool by_tensor : {false, true}) {
      LinearResult product{
          .weights = {random_matrix(random, format, 144, 272)}, .alpha = 0.5, .beta = -2};
      add_input(random, product, code_dtype(format), 264);
      if (format == FP8) {
        product.quantized_input.scales =
            generate(DType::F32, {by_tensor ? 1 : 264}, [](int64_t i) { return 0.01 + 1e-4 * i; });
        if (by_tensor) product.weights[0].scales = filled(DType::BF16, {}, 0.02);
      }
      for (const DType output : {is_plain(format) ? code_dtype(format) : DType::BF16, DType::F32}) {
        product.bias = by_tensor ? random.normal(output, {144}) : TensorView{};
        product.residual = random.normal(output, {264, 144});
        expect_right(product,
                     {.output = output, .max_rows = 301, .output_gap = 8, .in_place = by_tensor});
      }
    }
  }
}

TEST_P(LinearValues, LargeBlockwiseProductsGetTheWholeEpilogue) {
  const int64_t half = stream().device().is_host() ? 64 : 4160;
  const int64_t rows = stream().device().is_host() ? 3 : 501;
  LinearResult product{.weights = {random_matrix(random, FP8Block, half, 144),
                                   random_matrix(random, FP8Block, half, 144)},
                       .bias = random.normal(DType::BF16, {2 * half}),
                       .alpha = 0.5,
                       .beta = -2};
  product.weights[1].global_scale = filled(DType::F32, {}, 0.3);
  add_input(random, product, DType::E4M3, rows);
  for (const Gating gating : {Gating::None, Gating::Halves}) {
    product.gating = gating;
    product.residual = random.normal(DType::BF16, {rows, gating == Gating::None ? 2 * half : half});
    for (const int64_t offset : {0, 1})
      expect_right(product, {.output_offset = offset, .in_place = offset == 0});
  }
}

// The FP8 bound must allow for the worst case, so this holds the usual one far below it.
TEST_P(LinearValues, Fp8SumsArePromotedOverALongK) {
  for (const WeightFormat format : {FP8, FP8Block}) {
    for (const int64_t rows : {2, 130}) {
      // 8192 times 1.125, which 14 bits could not add up.
      const MatrixView weight{format, same_bytes({16, 8192}, 0x39),
                              filled(DType::F32, {1, format == FP8 ? 1 : 64}, 1)};
      const MatrixView input{format, same_bytes({rows, 8192}, 0x38),
                             filled(DType::F32, {rows, format == FP8 ? 1 : 64}, 1)};
      EXPECT_THAT(values_of(multiply({.quantized_input = input, .weights = {weight}}, kInF32)),
                  Each(9216));
    }
  }
}

// Small, so that it can run under compute-sanitizer.
TEST_P(LinearValues, EachEngineAtRaggedEdges) {
  for (const Pairing pairing :
       {Pairing{NVFP4, DType::BF16}, {FP8Block, DType::E4M3}, {BF16, DType::BF16}}) {
    LinearResult product{.weights = {random_matrix(random, pairing.format, 75, 1040)},
                         .bias = random.normal(DType::BF16, {75})};
    for (const int64_t rows : {1, 13, 50, 300}) {
      add_input(random, product, pairing.activation, rows);
      expect_right(product, {.max_rows = 300});
    }
  }
}

TEST(LinearBound, RejectsAnOutputThatIsOffByOneTerm) {
  const auto share = [&](double value) {
    return check_linear({.input = filled(DType::BF16, {1, 64}, 1),
                         .weights = {fp4_ones(MXFP4, 2, 64, 127)},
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
