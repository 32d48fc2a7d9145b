// Every pairing of weight and input, on every path, over shapes and epilogues.

#include <gmock/gmock.h>

#include <algorithm>

#include "formats/matrix_parts.hpp"
#include "ops/linear_fixture.hpp"

namespace sluice::test {
namespace {

class LinearShapes : public OnEveryPath {
 protected:
  [[nodiscard]] bool on_host() const { return stream().device().is_host(); }
  const Pairing pairing = GetParam().pairing;
  Random random{static_cast<uint64_t>(pairing.format) * 100 +
                static_cast<uint64_t>(pairing.activation)};
};
SLUICE_ON_EVERY_PAIRING(LinearShapes);

TEST_P(LinearShapes, RandomProductsStayWithinTheBound) {
  for (int trial = 0; trial < 3; ++trial) {
    const int64_t n =
        2 * random.between(1, on_host() ? 20 : random.pick({10, 150, 700})) - trial % 2;
    const int64_t step = k_multiple(pairing.format);
    const int64_t k = step * random.between(1, (on_host() ? 300 : random.pick({100, 2000})) / step);
    const int64_t max_rows = random.between(1, on_host()    ? 9
                                               : trial == 0 ? 8
                                               : trial == 1 ? 40
                                                            : 200);
    const DType output = bit_width(pairing.activation) <= 8
                             ? random.pick({DType::BF16, DType::F16, DType::F32})
                             : random.pick({pairing.activation, DType::F32});
    LinearResult product{.weights = {random_matrix(random, pairing.format, n, k)}};
    for (const int64_t rows : {int64_t{1}, random.between(1, max_rows), max_rows}) {
      add_input(random, product, pairing.activation, rows);
      product.bias = random.coin()
                         ? random.normal(random.pick({DType::BF16, DType::F16, DType::F32}), {n})
                         : TensorView{};
      product.residual = random.coin() ? random.normal(output, {rows, n}) : TensorView{};
      product.alpha = random.pick({1.0F, -0.3F});
      product.beta = random.pick({1.0F, 2.5F});
      expect_right(product, {.output = output,
                             .max_rows = max_rows,
                             .input_gap = random.between(0, 2),
                             .output_gap = random.between(0, 2),
                             .output_offset = random.between(0, 1),
                             .in_place = random.coin()});
    }
  }
}

// One lost or doubled term shows at any K, which a bound cannot promise.
TEST_P(LinearShapes, IntegerSumsAreExactAtEveryRowCount) {
  const int64_t most = on_host() ? 3 : 600;
  LinearResult product{.weights = {integer_matrix(random, pairing.format, 200, 1184)}};
  for (int64_t rows = 1; rows <= most; rows += 1 + rows / 3) {
    add_input(random, product, pairing.activation, rows, true);
    product.output = multiply(product, {.output = DType::F32, .max_rows = most});
    const LinearError error = check_linear(product);
    ASSERT_EQ(error.worst_share_of_bound, 0)
        << rows << " rows, at [" << error.worst_row << ", " << error.worst_column << "]";
  }
}

TEST_P(LinearShapes, JoinedMatricesKeepTheirScalesAndGate) {
  const int64_t half = pairing.format == WeightFormat::FP8Block ? 192 : 139;
  const auto part = [&](int64_t n) { return random_matrix(random, pairing.format, n, 160); };
  LinearResult product{.weights = {part(half), part(half)},
                       .gate = {random.pick({GateFunction::SwiGLU, GateFunction::GeGLU,
                                             GateFunction::GeGLUTanh, GateFunction::ClampedSwiGLU}),
                                1.5},
                       .bias = random.normal(DType::F32, {2 * half}),
                       .alpha = 0.125};
  for (const Gating gating : {Gating::None, Gating::Halves, Gating::Interleaved}) {
    product.gating = gating;
    for (const int64_t rows : {3, on_host() ? 4 : 40}) {
      add_input(random, product, pairing.activation, rows);
      product.residual =
          random.normal(DType::F32, {rows, gating == Gating::None ? 2 * half : half});
      expect_right(product, {.output = DType::F32, .max_rows = 40, .in_place = rows == 3});
    }
  }
}

using LinearEdges = OnEveryPath;
SLUICE_ON_EVERY_PATH(LinearEdges);

// Tiles of fewer rows than a fragment look cheapest for these.
TEST_P(LinearEdges, NarrowF32WeightsKeepTheirRowsApart) {
  Random random(1);
  for (const auto [n, k, rows, max_rows] :
       {std::array{1, 4096, 64, 64}, {2, 4096, 9, 64}, {3, 768, 128, 128}, {128, 4096, 64, 64}}) {
    LinearResult product{.weights = {random_matrix(random, WeightFormat::F32, n, k)}};
    add_input(random, product, DType::F32, rows);
    expect_right(product, {.max_rows = max_rows});
  }
}

TEST_P(LinearEdges, Fp8RowsThatFitNoSingleTileAreSplit) {
  Random random(2);
  LinearResult product{.weights = {random_matrix(random, WeightFormat::FP8, 40, 272)}};
  add_input(random, product, DType::E4M3, 61);
  expect_right(product);
}

// Where the residual cancels the GEMM, an earlier rounding is far past the bound.
TEST_P(LinearEdges, AResidualInPlaceIsAddedBeforeTheRounding) {
  Random random(3);
  for (const WeightFormat format : {WeightFormat::BF16, WeightFormat::F16}) {
    const DType type = code_dtype(format);
    LinearResult product{.weights = {random_matrix(random, format, 64, 8)},
                         .residual = random.normal(type, {128, 64})};
    add_input(random, product, type, 128);
    expect_right(product, {.in_place = true});

    const TensorView weight = product.weights[0].codes;
    const TensorView output = to_device(stream(), product.residual);
    MatmulPlan(stream(), {.input = type, .max_rows = 128, .n = 64, .k = 8, .transpose_b = true})
        .execute(stream(),
                 {to_device(stream(), product.input), to_device(stream(), weight), output, output});
    product.output = to_host(stream(), output);
    expect_within_bound(product);
  }
}

TEST_P(LinearEdges, DescribeNamesTheKernelOfAContiguousOutputFirst) {
  const auto describe = [&](int64_t n) {
    return LinearPlan(stream(), {.weight = {WeightFormat::F32, n, 4096, DType::F32},
                                 .max_rows = 64,
                                 .portable = GetParam().portable})
        .describe(64);
  };
  if (GetParam().device.is_host() || GetParam().portable) {
    EXPECT_THAT(describe(128), testing::Not(testing::HasSubstr("cuBLASLt")));
    return;
  }
  EXPECT_THAT(describe(1), testing::ContainsRegex("^(streaming|portable) [0-9]+x"));
  EXPECT_THAT(describe(128), testing::ContainsRegex("^cuBLASLt .(streaming|portable) .*operands"));
}

}  // namespace
}  // namespace sluice::test
