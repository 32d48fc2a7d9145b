#include <cmath>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;

/// Half a step of the type, and the documented 2^-18 for the arithmetic.
double relative_bound(DType dtype) {
  return (dtype == DType::BF16 ? 0x1p-8 : (dtype == DType::F16 ? 0x1p-11 : 0x1p-24)) + 0x1p-18;
}

class RmsNorm : public OnEveryContext {
 protected:
  [[nodiscard]] Values fetch(const TensorView& view) const {
    return values_of(to_host(stream(), view));
  }

  [[nodiscard]] Values normalize(DType dtype, const Values& row, float epsilon) const {
    const Dims shape{1, std::ssize(row)};
    const TensorView rows =
        to_device(stream(), generate(dtype, shape, [&](int64_t i) { return row[i]; }));
    RmsNormPlan(stream(), {.k = shape[1], .max_rows = 1, .dtype = dtype})
        .execute(stream(), {.input = rows, .output = rows, .epsilon = epsilon});
    return fetch(rows);
  }
};
SLUICE_ON_EVERY_CONTEXT(RmsNorm);

TEST_P(RmsNorm, AddsNormalisesAndWeighs) {
  const auto on_device = [&](const Dims& shape, const Values& values) {
    return to_device(stream(), generate(DType::BF16, shape, [&](int64_t i) { return values[i]; }));
  };
  const TensorView input = on_device({1, 4}, {1, -1, 0, 3});
  const TensorView residual = on_device({1, 4}, {2, 0, 1, -2});
  RmsNormPlan(stream(), {.k = 4, .max_rows = 1})
      .execute(stream(), {.input = input,
                          .residual = residual,
                          .weight = on_device({4}, {0, 1, -1, 7}),
                          .sum = residual,
                          .output = input,
                          .epsilon = 1,
                          .weight_offset = 1});
  EXPECT_THAT(fetch(residual), ElementsAre(3, -1, 1, 1));
  EXPECT_THAT(fetch(input), ElementsAre(1.5, -1, 0, 4));
}

TEST_P(RmsNorm, ASandwichNormalisesItsInputBeforeTheResidualIsAdded) {
  const RmsNormPlan plan(stream(), {.k = 4, .max_rows = 1, .sandwich = true});
  const auto on_device = [&](const Dims& shape, const Values& values) {
    return to_device(stream(), generate(DType::BF16, shape, [&](int64_t i) { return values[i]; }));
  };
  for (const double size : {8.0, 0x1p100, 0x1p-100}) {
    RmsNormOperands operands{.input = on_device({1, 4}, {size, -size, size, size}),
                             .residual = on_device({1, 4}, {5, -4, 3, -2}),
                             .weight = on_device({4}, {0, 1, 2, 3}),
                             .sum = stream().allocate(DType::BF16, {1, 4}),
                             .epsilon = 0,
                             .weight_offset = 1,
                             .input_weight = on_device({4}, {0, 1, 2, 7}),
                             .sum_scale = 0.5};
    plan.execute(stream(), operands);
    EXPECT_THAT(fetch(operands.sum), ElementsAre(3, -3, 3, 3));
    operands.output = operands.input;
    plan.execute(stream(), operands);
    EXPECT_THAT(fetch(operands.output), ElementsAre(1, -2, 3, 4));
  }
}

TEST_P(RmsNorm, FollowsTheFormulaAtAnyWidthAndAlignment) {
  Random random(1);
  const std::tuple<DType, DType, int64_t> cases[] = {
      {DType::BF16, DType::BF16, 1},     {DType::BF16, DType::BF16, 576},
      {DType::BF16, DType::BF16, 2880},  {DType::BF16, DType::BF16, 8192},
      {DType::F16, DType::F32, 8200},    {DType::F32, DType::F32, 1001},
      {DType::BF16, DType::BF16, 32768}, {DType::BF16, DType::BF16, 128},
      {DType::F16, DType::F16, 200},     {DType::F32, DType::BF16, 512}};
  for (const auto& [dtype, weight_dtype, k] : cases) {
    const RmsNormPlan plan(stream(), {k, 19, dtype, weight_dtype});
    for (const int64_t margin : {0, 1, 8}) {
      SCOPED_TRACE(testing::Message() << dtype << " k " << k << " margin " << margin);
      const Dims wide{k > 4096 ? 2 : k > 512 ? 3 : 19, k + 2 * margin};
      const auto inner = [&, k = k](const TensorView& view) {
        return view.slice(1, margin, margin + k);
      };
      const TensorView input = inner(to_device(stream(), random.normal(dtype, wide)));
      const TensorView residual = inner(to_device(stream(), random.normal(dtype, wide)));
      const TensorView weight = to_device(stream(), random.normal(weight_dtype, {k}));
      const TensorView sum = stream().allocate(dtype, input.shape);
      const TensorView framed = to_device(stream(), filled(dtype, wide, 7));
      plan.execute(stream(), {input, residual, weight, sum, inner(framed), {}, 0.01F, 0.5F});

      const Values first = fetch(input);
      const Values second = fetch(residual);
      const Values sums = fetch(sum);
      ASSERT_TRUE(same_values(sums, values_of(generate(dtype, input.shape, [&](int64_t i) {
                                return first[i] + second[i];
                              }))));
      const Values weights = fetch(weight);
      const Values output = fetch(inner(framed));
      int wrong = 0;
      for (int64_t start = 0; start < std::ssize(sums); start += k) {
        double squares = 0;
        for (int64_t i = 0; i < k; ++i) squares += sums[start + i] * sums[start + i];
        for (int64_t i = 0; i < k; ++i) {
          const double exact =
              sums[start + i] / std::sqrt(squares / k + 0.01F) * (weights[i] + 0.5);
          const double subnormal = dtype == DType::F16 ? 0x1p-25 : 0;
          const double bound = std::abs(exact) * relative_bound(dtype) + subnormal;
          if (!(std::abs(output[start + i] - exact) <= bound)) ++wrong;
        }
      }
      EXPECT_EQ(wrong, 0);
      EXPECT_THAT(fetch(framed.slice(1, 0, margin)), Each(7));
      EXPECT_THAT(fetch(framed.slice(1, margin + k, wide[1])), Each(7));
    }
  }
}

TEST_P(RmsNorm, TakesValuesWhoseSquaresLeaveFp32) {
  for (const double size : {0x1p127, 0x1p64, 0x1p-64, 0x1p-133}) {
    EXPECT_THAT(normalize(DType::BF16, {size, 0, 0, 0}, 0), ElementsAre(2, 0, 0, 0)) << size;
  }
  EXPECT_THAT(normalize(DType::BF16, Values(5000, -0x1p127), 1e-6F), Each(-1));
  EXPECT_THAT(normalize(DType::BF16, {0, 0, 0}, 1e-6F), Each(0));
  EXPECT_THAT(normalize(DType::BF16, {1, NAN, 2}, 1e-6F), Each(testing::IsNan()));
}

TEST_P(RmsNorm, ShortRowsThatShareAWarpKeepTheirOwnRange) {
  const Values sizes{1, 0x1p100, 3, 0x1p-100, 5};
  const TensorView rows = to_device(
      stream(), generate(DType::BF16, {5, 128}, [&](int64_t i) { return sizes[i / 128]; }));
  RmsNormPlan(stream(), {.k = 128, .max_rows = 5})
      .execute(stream(), {.input = rows, .output = rows, .epsilon = 0});
  EXPECT_THAT(fetch(rows), Each(1));
}

TEST_P(RmsNorm, QuantisesAsAQuantizePlanWouldItsOutput) {
  Random random(2);
  const RmsNormSpec specs[] = {
      {.k = 1001, .format = WeightFormat::FP8},
      {.k = 1001, .format = WeightFormat::FP8, .span = ScaleSpan::Tensor},
      {.k = 8400, .format = WeightFormat::FP8Block, .power_of_two = true},
      {.k = 576, .format = WeightFormat::MXFP8},
      {.k = 100, .format = WeightFormat::FP8},
      {.k = 200, .format = WeightFormat::FP8Block},
      {.k = 64, .format = WeightFormat::MXFP4},
      {.k = 2880, .format = WeightFormat::NVFP4, .scale_layout = ScaleLayout::Swizzled}};
  for (RmsNormSpec spec : specs) {
    spec.max_rows = 3;
    const bool is_nvfp4 = spec.format == WeightFormat::NVFP4;
    const bool given = is_nvfp4 || spec.span == ScaleSpan::Tensor;
    const RmsNormPlan plan(stream(), spec);
    const auto new_output = [&] {
      MatrixView output = plan.allocate_quantized_output(3);
      if (given) stream().fill(is_nvfp4 ? output.global_scale : output.scales, 3);
      return output;
    };
    RmsNormOperands operands{.input = to_device(stream(), random.normal(DType::BF16, {3, spec.k})),
                             .weight = to_device(stream(), random.normal(DType::BF16, {spec.k})),
                             .quantized_output = new_output()};
    plan.execute(stream(), operands);
    const MatrixView alone = std::exchange(operands.quantized_output, new_output());
    operands.output = stream().allocate(DType::BF16, operands.input.shape);
    plan.execute(stream(), operands);

    const MatrixView expected = new_output();
    QuantizePlan(stream(), {alone.format, spec.k, 3, DType::BF16, spec.span, spec.power_of_two,
                            spec.scale_layout, given})
        .execute(stream(), {operands.output, expected});
    const auto parts_of = [&](const MatrixView& matrix) {
      return std::pair(bytes_of(to_host(stream(), matrix.codes)),
                       bytes_of(to_host(stream(), matrix.scales)));
    };
    EXPECT_TRUE(parts_of(alone) == parts_of(expected)) << alone.format;
    EXPECT_TRUE(parts_of(operands.quantized_output) == parts_of(expected)) << alone.format;
  }
}

TEST_P(RmsNorm, AChainGivesTheSameBitsWithAndWithoutDependentLaunch) {
  Random random(3);
  const RmsNormPlan plan(stream(), {.k = 576, .max_rows = 40});
  const TensorView start = random.normal(DType::BF16, {40, 576});
  const auto run = [&](bool dependent) {
    const TensorView rows = to_device(stream(), start);
    const TensorView total = to_device(stream(), start);
    const bool before = dependent_launch_enabled();
    set_dependent_launch(dependent);
    const Graph graph = stream().capture([&] {
      for (int i = 0; i < 8; ++i) {
        plan.execute(stream(), {.input = rows, .residual = total, .sum = total, .output = rows});
      }
    });
    set_dependent_launch(before);
    graph.launch(stream());
    return fetch(total);
  };
  EXPECT_TRUE(same_values(run(true), run(false)));
}

TEST_P(RmsNorm, RefusesWhatBreaksItsContract) {
  const auto refuses_spec = [&](const RmsNormSpec& spec, const char* text) {
    EXPECT_THAT([&] { RmsNormPlan(stream(), spec); }, fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses_spec({.k = 32769, .max_rows = 1}, "k: expected 1 to 32768, got 32769");
  refuses_spec({.k = 8}, "max_rows: expected 1 to");
  refuses_spec({8, 1, DType::I32}, "dtype: expected bf16, f16 or f32, got i32");
  refuses_spec({.k = 8, .max_rows = 1, .format = WeightFormat::NVFP4}, "a multiple of 16");
  refuses_spec({.k = 8, .max_rows = 1, .power_of_two = true}, "format: expected one");

  const RmsNormPlan plan(stream(), {.k = 8, .max_rows = 2});
  const TensorView all = to_device(stream(), filled(DType::BF16, {4, 8}, 5));
  const TensorView top = all.slice(0, 0, 2);
  const TensorView bottom = all.slice(0, 2, 4);
  const auto refuses = [&](const RmsNormOperands& operands, const char* text) {
    EXPECT_THAT([&] { plan.execute(stream(), operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({.input = all, .output = all}, "input: expected at most 2 rows");
  refuses({.input = top}, "output: expected bf16[2, 8], got none");
  refuses({.input = top, .residual = all, .output = top}, "residual: expected bf16[2, 8], got");
  refuses({.input = top, .weight = bottom, .output = top}, "weight: expected bf16[8], got");
  refuses({.input = top, .output = all.slice(0, 1, 3)}, "output: expected memory of its own");
  refuses({.input = top, .sum = bottom, .output = bottom}, "overlaps sum");
  refuses({.input = top, .output = top, .epsilon = -1}, "epsilon: expected a finite number");
  refuses({.input = top, .output = top, .input_weight = top},
          "input_weight: expected none without sandwich");
  refuses({.input = top, .output = top, .sum_scale = 2},
          "sum_scale: expected 1 without sandwich, got 2");
  const RmsNormPlan sandwich(stream(), {.k = 8, .max_rows = 2, .sandwich = true});
  EXPECT_THAT([&] { sandwich.execute(stream(), {.input = top}); },
              test::refuses("unless there is a sum, got none"));
  plan.execute(stream(), {.input = top.slice(0, 0, 0), .output = top.slice(0, 0, 0)});
  EXPECT_THAT(fetch(all), Each(5));
}

}  // namespace
}  // namespace sluice::test
