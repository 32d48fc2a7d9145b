// A LinearPlan that normalizes its input.

#include <gmock/gmock.h>

#include "core/sizes.hpp"
#include "ops/linear_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;

class LinearNorm : public OnEveryPath {
 protected:
  [[nodiscard]] LinearPlan normalizing_plan(const PackedWeight& weight, int64_t max_rows) const {
    return {stream(),
            {.weight = weight.spec(),
             .max_rows = max_rows,
             .portable = GetParam().portable,
             .normalizes = true}};
  }

  /// The rows are the reference's to one rounding, and the output is their GEMM.
  void expect_norm_then_product(const MatrixView& matrix, Gating gating, const TensorView& input,
                                const TensorView& norm) {
    const int64_t rows = input.shape[0];
    const int64_t k = input.shape[1];
    const auto aligned_rows = [&] {
      return stream().allocate(input.dtype, {rows, round_up(k, 8)}).slice(1, 0, k);
    };
    const PackedWeight weight = pack(stream(), matrix, {input.dtype, gating});
    const Dims size{rows, gating == Gating::None ? matrix.n() : matrix.n() / 2};
    LinearResult result{
        .weights = {matrix}, .gating = gating, .bias = random.normal(input.dtype, {matrix.n()})};
    LinearOperands operands{.input = aligned_rows(),
                            .weight = weight,
                            .bias = to_device(stream(), result.bias),
                            .output = stream().allocate(input.dtype, size),
                            .norm_weight = norm.is_set() ? to_device(stream(), norm) : norm,
                            .normalized = aligned_rows(),
                            .norm_epsilon = 0.25,
                            .norm_offset = 0.5};
    stream().copy_blocking(operands.input, input);
    const LinearPlan plan = normalizing_plan(weight, rows);
    plan.execute(stream(), operands);
    result.input = to_host(stream(), operands.normalized);
    result.output = to_host(stream(), operands.output);
    expect_within_bound(result);

    const Stream host = Context::host().create_stream();
    const TensorView exact = host_tensor(input.dtype, input.shape);
    RmsNormPlan(host, {.k = k, .max_rows = rows, .dtype = input.dtype})
        .execute(host, {.input = input,
                        .weight = norm,
                        .output = exact,
                        .epsilon = 0.25,
                        .weight_offset = 0.5});
    const Values expected = values_of(exact);
    const Values actual = values_of(result.input);
    const double step = input.dtype == DType::BF16 ? 0x1p-7 : 0x1p-10;
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], step * std::abs(expected[i]) + 0x1p-24) << i;
    }

    operands.normalized = {};
    stream().fill_bytes(operands.output, 0xFF);
    plan.execute(stream(), operands);
    EXPECT_TRUE(bytes_of(to_host(stream(), operands.output)) == bytes_of(result.output));
  }

  Random random{1};
};
SLUICE_ON_EVERY_PATH(LinearNorm);

TEST_P(LinearNorm, OneRowOfEachFormatAndWidth) {
  for (const auto& [format, type, n, k] : {std::tuple{NVFP4, DType::BF16, 520, 2880},
                                           {INT4, DType::F16, 40, 8192},
                                           {FP8Block, DType::BF16, 9000, 72},
                                           {BF16, DType::BF16, 128, 2048},
                                           {BF16, DType::BF16, 4500, 2880},  // Short blocks.
                                           {F16, DType::F16, 34, 101}}) {
    expect_norm_then_product(random_matrix(random, format, n, k),
                             n == 520 ? Gating::Halves : Gating::None, random.normal(type, {1, k}),
                             random.normal(type, {k}));
  }
}

TEST_P(LinearNorm, AFewRowsShareTheGemmsLaunchOnHopper) {
  for (const auto& [format, type, rows, n, k] : {std::tuple{NVFP4, DType::BF16, 2, 520, 2880},
                                                 {INT4, DType::F16, 2, 40, 4096},
                                                 {BF16, DType::BF16, 4, 72, 2048},
                                                 {FP8, DType::BF16, 3, 300, 72}}) {
    const MatrixView matrix = random_matrix(random, format, n, k);
    expect_norm_then_product(matrix, n == 520 ? Gating::Halves : Gating::None,
                             random.normal(type, {rows, k}), random.normal(type, {k}));
    const LinearPlan plan = normalizing_plan(pack(stream(), matrix, {type}), rows);
    EXPECT_EQ(plan.describe(rows).starts_with("normalising"),
              plan.describe(1).starts_with("normalising"));
  }
}

TEST_P(LinearNorm, ManyRowsOrNoWeight) {
  const MatrixView matrix = random_matrix(random, NVFP4, 64, 96);
  expect_norm_then_product(matrix, Gating::None, random.normal(DType::BF16, {5, 96}),
                           random.normal(DType::BF16, {96}));
  expect_norm_then_product(matrix, Gating::None, random.normal(DType::BF16, {1, 96}), {});
}

TEST_P(LinearNorm, SquaresPastFp32AndWideChannels) {
  MatrixView matrix = random_matrix(random, MXFP4, 40, 96);
  matrix.scales = generate_bytes({40, 3}, [](int64_t i) { return i % 7 == 0 ? 3 : 125; });
  const auto value = [](int64_t i) { return (i / 96 == 1 ? 1 : 1e28) * (i % 97 - 40); };
  for (const int64_t rows : {1, 3}) {
    expect_norm_then_product(matrix, Gating::None, generate(DType::BF16, {rows, 96}, value),
                             random.normal(DType::BF16, {96}));
  }
}

TEST_P(LinearNorm, BadOperandsAreRefusedByName) {
  const PackedWeight weight = pack(stream(), random_matrix(random, NVFP4, 64, 96));
  const LinearPlan plan = normalizing_plan(weight, 1);
  const LinearOperands good{.input = stream().allocate(DType::BF16, {1, 96}),
                            .weight = weight,
                            .output = stream().allocate(DType::BF16, {1, 64}),
                            .norm_weight = stream().allocate(DType::BF16, {96})};
  const auto expect_refused = [&](const LinearPlan& target, const auto& spoil, const char* text) {
    LinearOperands operands = good;
    spoil(operands);
    EXPECT_THAT([&] { target.execute(stream(), operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  expect_refused(
      plan, [](auto& o) { o.norm_weight = o.norm_weight.slice(0, 0, 64); },
      "norm_weight: expected bf16[96], got bf16[64]");
  expect_refused(
      plan, [](auto& o) { o.normalized = o.input; }, "normalized: ");
  expect_refused(
      plan, [](auto& o) { o.norm_epsilon = -1; }, "norm_epsilon: expected");
  expect_refused(
      make_plan(weight, 1), [](auto&) {}, "norm_weight: expected none");
  const LinearSpec quantized{
      .weight = {FP8, 64, 64, DType::E4M3}, .max_rows = 1, .normalizes = true};
  EXPECT_THAT([&] { LinearPlan(stream(), quantized); },
              fails_with(ErrorCode::InvalidArgument,
                         "normalizes: expected a weight that takes bf16 or f16"));
  const LinearSpec wide{
      .weight = {WeightFormat::BF16, 1, 32769}, .max_rows = 1, .normalizes = true};
  EXPECT_THAT([&] { LinearPlan(stream(), wide); },
              refuses("normalizes: expected a K of at most 32768"));
}

}  // namespace
}  // namespace sluice::test
