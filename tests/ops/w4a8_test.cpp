// 4-bit weights by e4m3 inputs, and a gate that writes e4m3.

#include <gmock/gmock.h>

#include <cmath>

#include "ops/bank_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::w4a8_test {
namespace {

using namespace test;
using enum WeightFormat;
using testing::Each;

constexpr Call kInF32{.output = DType::F32};

MatrixView fp8_rows(int64_t rows, int64_t k, const auto& value) {
  return {FP8, generate(DType::E4M3, {rows, k}, value), filled(DType::F32, {1}, 1)};
}

/// Codes 0 to 15, again and again.
TensorView every_code(int64_t n, int64_t k) {
  return generate_bytes({n, k / 2}, [](int64_t i) { return i % 8 * 0x22 + 0x10; });
}

class W4A8 : public OnEveryPath {
 protected:
  /// Each row of the input picks one weight. A channel with a NaN is NaN throughout.
  void expect_weights(const MatrixView& matrix, const auto& as_multiplied) const {
    const int64_t k = matrix.k();
    const MatrixView identity = fp8_rows(k, k, [&](int64_t i) { return i / k == i % k; });
    const Values output =
        values_of(multiply({.quantized_input = identity, .weights = {matrix}}, kInF32));
    for (int64_t channel = 0; channel < matrix.n(); ++channel) {
      const Values row = row_of(matrix, channel);
      const bool has_nan = std::ranges::any_of(row, [](double x) { return std::isnan(x); });
      for (int64_t i = 0; i < k; ++i) {
        const float expected = has_nan ? NAN : as_multiplied(row[i]);
        ASSERT_THAT(output[i * matrix.n() + channel], testing::NanSensitiveDoubleEq(expected))
            << matrix.format << " at [" << channel << ", " << i << "]";
      }
    }
  }

  Random random{18};
};
SLUICE_ON_EVERY_PATH(W4A8);

/// Channel c has a block of scale byte c, among blocks of `others`.
MatrixView with_every_scale(WeightFormat format, int others) {
  const int64_t blocks = 160 / scale_block(format);
  return {format, every_code(256, 160), generate_bytes({256, blocks}, [&](int64_t i) {
            return i % blocks == i / blocks % blocks || others < 0 ? i / blocks : others;
          })};
}

TEST_P(W4A8, EveryMxfp4CodeUnderEveryScaleIsExact) {
  for (const int others : {-1, 127})
    expect_weights(with_every_scale(MXFP4, others), std::identity{});
}

TEST_P(W4A8, AnNvfp4WeightIsRoundedToFourBitsWhateverItsScale) {
  const auto rounded = [](double weight) {
    if (weight == 0) return weight;
    const double unit = std::ldexp(1, std::ilogb(weight));
    const double result = unit * values_of(filled(DType::E4M3, {1}, weight / unit))[0];
    EXPECT_LE(21 * std::abs(result - weight), std::abs(weight));
    return result;
  };
  for (const int others : {-1, 0x7E, 0x0B})
    expect_weights(with_every_scale(NVFP4, others), rounded);
}

TEST_P(W4A8, EveryInt4CodeWithEveryZeroIsExact) {
  for (const int64_t group : {32, 64, 96, 128, 256}) {
    const int64_t groups = ceil_div(256, group);
    const TensorView zeros = generate_bytes({4, 4 * groups}, [&](int64_t i) {
      return (i % 4 + i / 4 / groups * 4 + i / 4) % 8 * 0x22 + 0x10;
    });
    expect_weights({.format = INT4,
                    .codes = every_code(32, 256).reinterpret(DType::I32, {32, 32}),
                    .scales = generate(DType::F16, {32, groups},
                                       [&](int64_t) {
                                         return random.pick({0.333, -2.7, 0.0, 0x1p-24, 6e4});
                                       }),
                    .zeros = zeros.reinterpret(DType::I32, {4, groups}),
                    .group_size = group},
                   std::identity{});
  }
}

TEST_P(W4A8, AGroupsScaleMayBeNegative) {
  const MatrixView weight{
      .format = INT4,
      .codes =
          generate_bytes({8, 128}, [](int64_t) { return 0x99; }).reinterpret(DType::I32, {8, 32}),
      .scales = generate(DType::F16, {8, 2}, [](int64_t i) { return i % 2 == 0 ? 0.5 : -0.25; }),
      .group_size = 128};
  const MatrixView ones = fp8_rows(1, 256, [](int64_t) { return 1; });
  EXPECT_THAT(values_of(multiply({.quantized_input = ones, .weights = {weight}})), Each(32));
}

TEST_P(W4A8, SumsArePromotedOverALongK) {
  // 28,672 times 1.125, which 14 bits could not add up.
  constexpr int64_t kK = 28'672;
  const MatrixView weight{MXFP4, generate_bytes({16, kK / 2}, [](int64_t) { return 0x22; }),
                          generate_bytes({16, kK / 32}, [](int64_t) { return 127; })};
  for (const int64_t rows : {2, 130}) {
    const MatrixView input = fp8_rows(rows, kK, [](int64_t) { return 1.125; });
    EXPECT_THAT(values_of(multiply({.quantized_input = input, .weights = {weight}}, kInF32)),
                Each(32'256));
  }
}

TEST_P(W4A8, AnyScaleBytesGetTheWholeEpilogue) {
  for (const WeightFormat format : {NVFP4, MXFP4}) {
    LinearResult product{.weights = {random_matrix(random, format, 70, 192)},
                         .bias = random.normal(DType::BF16, {70}),
                         .alpha = -0.5};
    MatrixView& matrix = product.weights[0];
    matrix.scales =
        generate_bytes(matrix.scales.shape, [&](int64_t) { return random.between(1, 140); });
    matrix.global_scale_rule = GlobalScaleRule::Multiply;
    for (const double global : {1.0, -0.3, 0.0}) {
      matrix.global_scale = filled(DType::F32, {}, global);
      product.gating = global < 0 ? Gating::Halves : Gating::None;
      add_input(random, product, DType::E4M3, 5);
      expect_right(product, kInF32);
    }
  }
}

TEST_P(W4A8, WideChannelsOfABankHaveTheirRowsScales) {
  TestBank bank = random_bank(random, {MXFP4, DType::E4M3}, 2, 40, 160);
  bank.matrices[1].scales =
      generate_bytes({40, 5}, [](int64_t i) { return i % 7 == 0 ? 90 : 125; });
  LinearResult source{.weights = bank.matrices};
  add_input(random, source, DType::E4M3, 3);
  source.quantized_input.scales = generate(DType::F32, {3}, [](int64_t i) { return 0.01 + i; });
  const GroupedOperands operands = grouped_operands(stream(), bank, source, 3);
  IndexedPlan(stream(), {.bank = operands.bank.spec(),
                         .max_groups = 1,
                         .max_group_rows = 3,
                         .portable = GetParam().portable})
      .execute(stream(), to_device(stream(), host_view(Ints{1})), operands);
  expect_groups(stream(), bank, source, operands.output, {{1, 0, {0, 1, 2}}});
}

TEST_P(W4A8, WhatItCannotMultiplyIsRefused) {
  const auto plan = [&](int64_t group_size, bool act_order) {
    return [=, this] {
      LinearPlan(stream(), {{INT4, 16, 256, DType::E4M3, Gating::None, group_size, act_order}, 1});
    };
  };
  EXPECT_THAT(plan(48, false), fails_with(ErrorCode::Unsupported,
                                          "group_size: expected a multiple of 32, or K, got 48"));
  EXPECT_THAT(plan(64, true), fails_with(ErrorCode::Unsupported,
                                         "activation: expected bf16 or f16 with act-order"));

  const PackedWeight weight = pack(stream(), random_matrix(random, MXFP4, 16, 64), {DType::E4M3});
  const LinearOperands operands{
      .quantized_input = upload(stream(), random_matrix(random, MXFP8, 1, 64)),
      .weight = weight,
      .output = stream().allocate(DType::BF16, {1, 16})};
  EXPECT_THAT([&] { make_plan(weight, 1).execute(stream(), operands); },
              refuses("quantized_input: expected fp8"));
}

using E4M3Output = W4A8;
SLUICE_ON_EVERY_PATH(E4M3Output);

TEST_P(E4M3Output, IsScaledRoundedAndSaturated) {
  const Values sums{3, -3, 4.4, 100, INFINITY, NAN};
  const LinearResult product{
      .input = filled(DType::F32, {1, 1}, 1),
      .weights = {{F32, generate(DType::F32, {6, 1}, [&](int64_t i) { return sums[i]; })}},
      .gate = {GateFunction::ReLU2},
      .output_scale = 0.5};
  const Values output = values_of(multiply(product, {.output = DType::E4M3}));
  EXPECT_THAT(Values(output.begin(), output.begin() + 4), testing::ElementsAre(18, 0, 40, 448));
  EXPECT_THAT(Values(output.begin() + 4, output.end()), Each(testing::IsNan()));
}

TEST_P(E4M3Output, StaysWithinTheBoundInEveryEpilogue) {
  const bool is_host = stream().device().is_host();
  for (const Pairing pairing :
       {Pairing{MXFP4, DType::E4M3}, {MXFP4, DType::BF16}, {FP8Block, DType::E4M3}}) {
    const int64_t n = is_host || pairing.format == MXFP4 ? 128 : 8192;
    LinearResult product{.weights = {random_matrix(random, pairing.format, n, 160)},
                         .bias = random.normal(DType::BF16, {n}),
                         .alpha = 0.1,
                         .output_scale = 0.03};
    if (pairing.format == MXFP4) *static_cast<uint8_t*>(product.weights[0].scales.data) = 3;
    for (const Gating gating : {Gating::Halves, Gating::None}) {
      product.gating = gating;
      product.gate = {gating == Gating::None ? GateFunction::ReLU2 : GateFunction::SwiGLU};
      for (const int64_t rows : {int64_t{1}, is_host ? 3 : int64_t{300}}) {
        add_input(random, product, pairing.activation, rows);
        expect_right(product, {.output = DType::E4M3, .output_offset = rows % 2});
      }
    }
  }
}

TEST_P(E4M3Output, StaysWithinTheBoundInAGroupedGemm) {
  for (const Gating gating : {Gating::Halves, Gating::None}) {
    TestBank bank = random_bank(random, {MXFP4, DType::E4M3}, 2, 96, 160, gating);
    bank.gate = {gating == Gating::None ? GateFunction::ReLU2 : GateFunction::SwiGLU};
    LinearResult product = bank.product(1);
    product.output_scale = 0.03;
    add_input(random, product, DType::E4M3, 40);
    GroupedOperands operands = grouped_operands(stream(), bank, product, 40);
    operands.output = stream().allocate(DType::E4M3, operands.output.shape);
    const IndexedPlan plan(stream(), {.bank = operands.bank.spec(),
                                      .max_groups = 1,
                                      .max_group_rows = 40,
                                      .output = DType::E4M3,
                                      .gate = bank.gate,
                                      .portable = GetParam().portable});
    const auto execute = [&] {
      plan.execute(stream(), to_device(stream(), host_view(Ints{1})), operands);
    };
    EXPECT_THAT(execute, refuses("output_scale: expected one for an e4m3 output"));
    operands.output_scale = product.output_scale;
    execute();
    product.output = to_host(stream(), operands.output);
    expect_within_bound(product);
  }
}

TEST_P(E4M3Output, NeedsAGateAndAScaleAndTakesNoResidual) {
  const MatrixView matrix = random_matrix(random, NVFP4, 32, 64);
  const PackedWeight plain = pack(stream(), matrix);
  EXPECT_THAT([&] { (void)make_plan(plain, 1, DType::E4M3); },
              refuses("output: expected e4m3 only after a gate"));
  LinearOperands operands{.input = stream().allocate(DType::BF16, {1, 64}),
                          .weight = pack(stream(), matrix, {.gating = Gating::Halves}),
                          .output = stream().allocate(DType::E4M3, {1, 16})};
  const auto execute = [&] {
    make_plan(operands.weight, 1, operands.output.dtype).execute(stream(), operands);
  };
  EXPECT_THAT(execute, refuses("output_scale: expected one for an e4m3 output"));
  operands.output_scale = 0;
  EXPECT_THAT(execute, refuses("output_scale: expected 2^-40 to 2^40, got 0"));
  operands.output_scale = 1;
  operands.residual = operands.output;
  EXPECT_THAT(execute, refuses("residual: expected none"));
  operands.residual = {};
  operands.output = stream().allocate(DType::BF16, {1, 16});
  EXPECT_THAT(execute, refuses("output_scale: expected none without an e4m3 output"));
}

}  // namespace
}  // namespace sluice::w4a8_test
