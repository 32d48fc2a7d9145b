// Plans that convert or move rows: QuantizePlan, RmsNormPlan, DequantizePlan, EmbeddingPlan and
// SelectRowsPlan.

#include "differential/trial.hpp"
#include "formats/matrix_parts.hpp"
#include "ops/bank_fixture.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::differential_rows_test {
namespace {

using namespace test;
using enum WeightFormat;

QuantizeSpec random_quantizer(Trial& trial, int64_t most_k) {
  QuantizeSpec spec{.format = trial.pick({NVFP4, MXFP4, FP8, FP8Block, MXFP8}),
                    .max_rows = trial.extent(5, 300),
                    .input = trial.float_type()};
  spec.k = round_up(trial.extent(300, std::min(most_k, 600'000 / spec.max_rows)),
                    trial.coin() ? 32 : k_multiple(spec.format));
  if (is_microscaled(spec.format)) {
    spec.scale_layout = trial.pick({ScaleLayout::RowMajor, ScaleLayout::Swizzled});
  } else {
    spec.span = trial.coin()         ? ScaleSpan::Row
                : spec.format == FP8 ? ScaleSpan::Tensor
                                     : ScaleSpan::Block;
    spec.power_of_two = trial.coin();
  }
  spec.given_scale = spec.format == NVFP4 || spec.span == ScaleSpan::Tensor;
  return spec;
}

std::string text_of(const QuantizeSpec& spec) {
  return concat(spec.input, Dims{spec.max_rows, spec.k}, " to ", spec.format, ", span ",
                static_cast<int>(spec.span), ", power_of_two ", spec.power_of_two,
                ", scale_layout ", static_cast<int>(spec.scale_layout), ", given_scale ",
                spec.given_scale);
}

/// A host output that holds other values. Its matrix's one scale serves as a given one.
MatrixView stale_output(Trial& trial, const QuantizeSpec& spec, int64_t rows) {
  MatrixView output = quantize({F32, trial.normal(DType::F32, {rows, spec.k})}, spec.format,
                               {.span = spec.span, .scale_layout = spec.scale_layout});
  if (spec.format == NVFP4 && trial.coin()) {
    output.global_scale = filled(DType::F32, {1}, 0.003);
    output.global_scale_rule = GlobalScaleRule::Multiply;
  }
  return output;
}

void expect_same_bits(const Trial& trial, const MatrixView& actual, const MatrixView& expected) {
  for (const auto part : {&MatrixView::codes, &MatrixView::scales, &MatrixView::global_scale}) {
    if (!(expected.*part).is_set()) continue;
    EXPECT_TRUE(bytes_of(trial.gather(actual.*part)) == bytes_of(expected.*part)) << actual.*part;
  }
}

TEST_P(Differential, Quantize) {
  run_trials(120, [](Trial& trial) {
    QuantizeSpec spec = random_quantizer(trial, 40'000);
    spec.given_scale = spec.given_scale && trial.coin();
    const int64_t rows = trial.between(1, spec.max_rows);
    trial.note(rows, " rows of ", text_of(spec));
    const QuantizeOperands host{trial.normal(spec.input, {rows, spec.k}),
                                stale_output(trial, spec, rows)};
    const QuantizeOperands operands{trial.scatter(host.input), trial.scatter(host.output, 1)};
    QuantizePlan(trial.stream, spec).execute(trial.stream, operands);
    QuantizePlan(trial.host, spec).execute(trial.host, host);
    expect_same_bits(trial, operands.output, host.output);
  });
}

TEST_P(Differential, RmsNorm) {
  run_trials(80, [](Trial& trial) {
    QuantizeSpec quantizer = random_quantizer(trial, 32768);
    if (quantizer.span == ScaleSpan::Block) quantizer.span = ScaleSpan::Row;
    const DType dtype = quantizer.input;
    const DType weight = trial.float_type();
    RmsNormSpec spec{quantizer.k, quantizer.max_rows, dtype, weight};
    if (trial.coin()) {
      spec = {spec.k,
              spec.max_rows,
              dtype,
              weight,
              quantizer.format,
              quantizer.span,
              quantizer.power_of_two,
              quantizer.scale_layout};
    }
    const Dims shape{trial.between(1, spec.max_rows), spec.k};
    trial.note(dtype, shape, " with weights in ", weight, ", quantised as ",
               spec.format ? text_of(quantizer) : "nothing");
    const RmsNormOperands host{.input = trial.normal(dtype, shape),
                               .residual = trial.maybe(trial.normal(dtype, shape)),
                               .weight = trial.maybe(trial.normal(weight, {spec.k})),
                               .sum = host_tensor(dtype, shape),
                               .output = host_tensor(dtype, shape),
                               .epsilon = trial.pick({1e-6F, 0.25F}),
                               .weight_offset = trial.pick({0.0F, 1.0F})};
    RmsNormPlan(trial.host, {spec.k, spec.max_rows, dtype, weight}).execute(trial.host, host);

    // A kernel moves whole vectors only if every operand is aligned.
    const int64_t alignment = trial.pick({1, 16});
    RmsNormOperands operands{.input = trial.scatter(host.input, alignment),
                             .residual = trial.scatter(host.residual, alignment),
                             .weight = trial.shift(host.weight, alignment),
                             .epsilon = host.epsilon,
                             .weight_offset = host.weight_offset};
    const RmsNormPlan plan(trial.stream, spec);
    MatrixView rounded, rounded_alone;
    if (spec.format) {
      rounded = stale_output(trial, quantizer, shape[0]);
      operands.quantized_output = rounded_alone = trial.scatter(rounded, alignment);
      plan.execute(trial.stream, operands);
      operands.quantized_output = trial.scatter(rounded, alignment);
    }
    const std::array places{operands.input, operands.residual, trial.blank(dtype, shape, alignment),
                            trial.blank(dtype, shape, alignment)};
    const std::vector<int64_t> order = permutation(trial, std::ssize(places));
    operands.sum = trial.maybe(places[order[0]]);
    operands.output = places[order[places[order[1]].is_set() ? 1 : 2]];
    plan.execute(trial.stream, operands);

    const TensorView output = trial.gather(operands.output);
    expect_within_a_step(output, host.output);
    if (operands.sum.is_set()) {
      EXPECT_TRUE(same_values(values_of(trial.gather(operands.sum)), values_of(host.sum)));
    }
    if (!spec.format) return;
    QuantizePlan(trial.host, quantizer).execute(trial.host, {output, rounded});
    expect_same_bits(trial, operands.quantized_output, rounded);
    expect_same_bits(trial, rounded_alone, rounded);
  });
}

TEST_P(Differential, SandwichNorm) {
  run_trials(40, [](Trial& trial) {
    const DType dtype = trial.float_type();
    const DType weight = trial.float_type();
    const Dims shape{trial.extent(4, 20), trial.extent(300, 32768)};
    RmsNormSpec spec{
        .k = shape[1], .max_rows = shape[0], .dtype = dtype, .weight = weight, .sandwich = true};
    trial.note(dtype, shape, " with weights in ", weight);
    RmsNormOperands host{.input = trial.normal(dtype, shape),
                         .residual = trial.maybe(trial.normal(dtype, shape)),
                         .weight = trial.maybe(trial.normal(weight, {spec.k})),
                         .sum = host_tensor(dtype, shape),
                         .output = host_tensor(dtype, shape),
                         .epsilon = trial.pick({1e-6F, 0.25F}),
                         .weight_offset = trial.pick({0.0F, 1.0F}),
                         .input_weight = trial.maybe(trial.normal(weight, {spec.k})),
                         .sum_scale = trial.pick({1.0F, 0.3F})};
    const int64_t alignment = trial.pick({1, 16});
    RmsNormOperands operands = host;
    for (const auto each : {&RmsNormOperands::input, &RmsNormOperands::residual,
                            &RmsNormOperands::weight, &RmsNormOperands::input_weight}) {
      operands.*each = trial.scatter(host.*each, alignment);
    }
    operands.sum = trial.maybe(operands.residual);
    if (!operands.sum.is_set()) operands.sum = trial.blank(dtype, shape, alignment);
    operands.output = trial.coin() ? operands.input : trial.blank(dtype, shape, alignment);
    RmsNormPlan(trial.stream, spec).execute(trial.stream, operands);
    RmsNormPlan(trial.host, spec).execute(trial.host, host);
    // The residual may cancel the norm, so a small sum keeps the fp32 error of those two.
    const TensorView sum = trial.gather(operands.sum);
    expect_within_a_step(sum, host.sum, dtype == DType::F32 ? 4 : 0x1p-6);

    spec.sandwich = false;
    RmsNormPlan(trial.host, spec)
        .execute(trial.host, {.input = sum,
                              .weight = host.weight,
                              .output = host.output,
                              .epsilon = host.epsilon,
                              .weight_offset = host.weight_offset});
    expect_within_a_step(trial.gather(operands.output), host.output);
  });
}

/// Random bits in any stored form of any format.
MatrixView random_table(Trial& trial) {
  const WeightFormat format = kAllFormats[trial.between(0, std::ssize(kAllFormats) - 1)];
  MatrixView matrix = random_stored(trial, format, trial.extent(20, 300), trial.extent(200, 2000));
  trial.note(format, Dims{matrix.n(), matrix.k()}, " with scales ", matrix.scales);
  return matrix;
}

MatrixView stored_on_device(Trial& trial, const MatrixView& matrix) {
  return trial.coin() ? upload(trial.stream, matrix)
                      : place(trial.stream, matrix, trial.pick({0, 1, 4}));
}

Ints random_rows(Trial& trial, int64_t among) {
  Ints rows(trial.extent(9, 300));
  for (int32_t& row : rows) row = static_cast<int32_t>(trial.between(0, among - 1));
  return rows;
}

TEST_P(Differential, Dequantize) {
  run_trials(120, [](Trial& trial) {
    const MatrixView matrix = random_table(trial);
    const TensorView output = trial.blank(trial.float_type(), {matrix.n(), matrix.k()});
    DequantizePlan(trial.stream, {matrix.format, output.dtype})
        .execute(trial.stream, {stored_on_device(trial, matrix), output});
    EXPECT_TRUE(
        same_values(values_of(trial.gather(output)), values_of(dequantize(matrix, output.dtype))));
  });
}

TEST_P(Differential, Embedding) {
  run_trials(120, [](Trial& trial) {
    const MatrixView table = random_table(trial);
    const Ints rows = random_rows(trial, table.n());
    const TensorView ids =
        trial.shift(index_tensor(trial.index_type(), {rows.begin(), rows.end()}));
    const TensorView output = trial.blank(trial.float_type(), {std::ssize(rows), table.k()});
    EmbeddingPlan(trial.stream, {table.format, output.dtype})
        .execute(trial.stream, {stored_on_device(trial, table), ids, output});
    EXPECT_TRUE(same_values(values_of(trial.gather(output)),
                            values_of(take_rows(dequantize(table, output.dtype), rows))));
  });
}

TEST_P(Differential, SelectRows) {
  run_trials(200, [](Trial& trial) {
    const DType dtype =
        trial.pick({DType::U8, DType::E4M3, DType::BF16, DType::F32, DType::I32, DType::I64});
    const int64_t count = trial.extent(9, 100);
    const int64_t width = round_up(trial.extent(40, 3000), trial.pick({1, 16}));
    const Dims shape = trial.between(0, 3) == 0 ? Dims{count} : Dims{count, width};
    const int32_t offset = trial.pick({0, -1, -5});
    trial.note(dtype, shape, ", index_offset ", offset);
    const TensorView input = generate_bytes({byte_size(dtype, element_count(shape))}, [&](int64_t) {
                               return trial.between(0, 255);
                             }).reinterpret(dtype, shape);
    const Ints rows = random_rows(trial, count);
    std::vector<int64_t> indices(rows.begin(), rows.end());
    for (int64_t& index : indices) index -= offset;
    const TensorView expected = take_rows(input, rows);
    const SelectRowsOperands operands{
        trial.scatter(input),
        trial.shift(index_tensor(trial.pick({DType::I32, DType::U32}), indices)),
        trial.blank(dtype, expected.shape), offset};
    SelectRowsPlan(trial.stream, {dtype}).execute(trial.stream, operands);
    EXPECT_TRUE(bytes_of(trial.gather(operands.output)) == bytes_of(expected));
  });
}

}  // namespace
}  // namespace sluice::differential_rows_test
