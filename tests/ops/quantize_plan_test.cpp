#include <cmath>

#include "formats/matrix_parts.hpp"
#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using Bytes = std::vector<uint8_t>;

/// One for each kernel.
constexpr auto kKinds = std::to_array<QuantizeSpec>({
    {.format = WeightFormat::FP8},
    {.format = WeightFormat::FP8, .span = ScaleSpan::Tensor},
    {.format = WeightFormat::FP8Block},
    {.format = WeightFormat::FP8Block, .span = ScaleSpan::Block},
    {.format = WeightFormat::MXFP8},
    {.format = WeightFormat::NVFP4},
    {.format = WeightFormat::MXFP4},
});

QuantizeSpec for_input(QuantizeSpec spec, const TensorView& input) {
  spec.k = input.shape[1];
  spec.max_rows = input.shape[0];
  spec.input = input.dtype;
  return spec;
}

MatrixView plain(const TensorView& values) {
  return {parse_weight_format(name(values.dtype)), values};
}

const TensorView& tensor_scale(const MatrixView& matrix) {
  return matrix.format == WeightFormat::NVFP4 ? matrix.global_scale : matrix.scales;
}

MatrixView fetch(const Stream& stream, MatrixView matrix) {
  for_each_part(matrix, [&](const char*, TensorView& part) { part = to_host(stream, part); });
  return matrix;
}

testing::AssertionResult same_bits(const MatrixView& actual, const MatrixView& expected) {
  for (const auto& [name, part] : {std::pair{"global_scale", &MatrixView::global_scale},
                                   {"scales", &MatrixView::scales},
                                   {"codes", &MatrixView::codes}}) {
    if (!(expected.*part).is_set()) continue;
    const Bytes ours = bytes_of(actual.*part);
    const Bytes theirs = bytes_of(expected.*part);
    if (ours == theirs) continue;
    const auto [first, second] = std::ranges::mismatch(ours, theirs);
    return testing::AssertionFailure() << name << " differ from byte " << first - ours.begin();
  }
  return testing::AssertionSuccess();
}

/// Few mantissa bits make ties. Rows lie up to `spread` binades apart, and a few values are zeros.
TensorView awkward_values(Random& random, DType dtype, const Dims& shape, int spread) {
  const int limit = dtype == DType::F16 ? 14 : 126;
  const int64_t top = random.pick<int64_t>({0, 0, limit, -limit, random.between(-limit, limit)});
  int64_t exponent = 0;
  int64_t steps = 0;
  return generate(dtype, shape, [&](int64_t i) {
    if (i % shape[1] == 0) {
      exponent = top - random.between(0, spread);
      steps = random.pick({0, 24, 448, 1 << 24, 1 << 24});
    }
    if (steps == 0 || random.between(0, 30) == 0) return random.pick({0.0, -0.0});
    const double fraction = static_cast<double>(random.between(-steps, steps)) / steps;
    return std::ldexp(fraction * 3.5, exponent - random.pick({0, 0, 0, 9, 160}));
  });
}

class QuantizePlans : public OnEveryContext {
 protected:
  /// `given` is the tensor's scale. Takes and returns host memory.
  static MatrixView run_on(const Stream& stream, QuantizeSpec spec, const TensorView& input,
                           std::optional<double> given = {},
                           GlobalScaleRule rule = GlobalScaleRule::Divide) {
    spec.given_scale = given.has_value();
    spec.poll_faults = given && !(*given > 0 && std::isfinite(*given));
    const QuantizePlan plan(stream, for_input(spec, input));
    MatrixView output = plan.allocate_output(input.shape[0]);
    output.global_scale_rule = rule;
    if (given) stream.fill(tensor_scale(output), *given);
    plan.execute(stream, {place(stream, input), output});
    return fetch(stream, output);
  }

  [[nodiscard]] Values round_trip(const QuantizeSpec& spec, const TensorView& input,
                                  std::optional<double> given = {},
                                  GlobalScaleRule rule = GlobalScaleRule::Divide) const {
    return values_of(dequantize(run_on(stream(), spec, input, given, rule), DType::F32));
  }

  void expect_hosts_bits(const QuantizeSpec& spec, const TensorView& input) const {
    EXPECT_TRUE(
        same_bits(run_on(stream(), spec, input), quantize(plain(input), spec.format,
                                                          {.span = spec.span,
                                                           .power_of_two = spec.power_of_two,
                                                           .scale_layout = spec.scale_layout})))
        << spec.format << " span " << static_cast<int>(spec.span) << " of " << input;
  }
};
SLUICE_ON_EVERY_CONTEXT(QuantizePlans);

TEST_P(QuantizePlans, BitsAreThoseOfTheHostsQuantiser) {
  Random random(1);
  for (QuantizeSpec spec : kKinds) {
    for (int trial = 0; trial < 24; ++trial) {
      const bool has_bytes = is_microscaled(spec.format);
      spec.power_of_two = !has_bytes && random.coin();
      spec.scale_layout =
          has_bytes && random.coin() ? ScaleLayout::Swizzled : ScaleLayout::RowMajor;
      const int64_t k = round_up(random.pick({1, 16, 40, 131, 256, 1040}),
                                 has_bytes ? scale_block(spec.format) : 1);
      const int64_t skipped = random.pick({0, 0, 1, 8});
      const DType dtype = std::array{DType::BF16, DType::F16, DType::F32}[trial % 3];
      const Dims shape{random.pick({1, 3, 33, k < 200 ? 259 : 5}), skipped + k};
      expect_hosts_bits(
          spec,
          awkward_values(random, dtype, shape, random.pick({0, 20})).slice(1, skipped, shape[1]));
    }
  }
}

TEST_P(QuantizePlans, TakesLongRowsAndManyRows) {
  Random random(2);
  TensorView wide = random.normal(DType::BF16, {2, 40'000});
  encode(DType::BF16, Values{9}, wide.slice(1, 39'999, 40'000).data);
  const TensorView tall = random.normal(DType::BF16, {30'000, 32});
  for (const QuantizeSpec& spec : kKinds) {
    expect_hosts_bits(spec, wide);
    expect_hosts_bits(spec, tall);
  }
}

TEST_P(QuantizePlans, ARowOfZerosHasFiniteScalesAndDecodesToZero) {
  for (const QuantizeSpec& spec : kKinds) {
    for (const double second_row : {0.0, 3.0}) {
      const MatrixView matrix = run_on(
          stream(), spec,
          generate(DType::BF16, {2, 128}, [&](int64_t i) { return i < 128 ? 0 : second_row; }));
      for (const double scale : values_of(matrix.scales))
        ASSERT_TRUE(std::isfinite(scale) && scale > 0);
      const Values values = values_of(dequantize(matrix, DType::BF16));
      EXPECT_THAT(std::span(values).first(128), Each(0)) << spec.format;
      EXPECT_THAT(std::span(values).last(128), Each(second_row)) << spec.format;
    }
  }
}

TEST_P(QuantizePlans, NanAndInfinitySpoilOnlyTheirValueOrTheirFp4Block) {
  for (const QuantizeSpec& spec : kKinds) {
    const int spoiled = code_dtype(spec.format) == DType::E2M1 ? scale_block(spec.format) : 1;
    for (const double bad : {double{NAN}, double{INFINITY}, -double{INFINITY}}) {
      for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
        const TensorView input =
            generate(dtype, {2, 128}, [&](int64_t i) { return i == 64 ? bad : 3; });
        const MatrixView matrix = run_on(stream(), spec, input);
        Values expected(256, 3);
        std::fill_n(expected.begin() + 64, spoiled, NAN);
        ASSERT_TRUE(same_values(values_of(dequantize(matrix, DType::BF16)), expected))
            << spec.format;
        ASSERT_TRUE(same_bits(matrix, run_on(Context::host().create_stream(), spec, input)));
      }
    }
  }
}

TEST_P(QuantizePlans, AGivenScaleIsKeptAndSaturates) {
  const TensorView input =
      generate(DType::F32, {2, 16}, [](int64_t i) { return i < 16 ? 3 : -1e30; });
  const auto halves = [](double first, double second) {
    Values values(16, first);
    values.resize(32, second);
    return values;
  };
  EXPECT_EQ(round_trip(kKinds[1], input, 0.5), halves(3, -224));
  EXPECT_EQ(round_trip(kKinds[5], input, 2), halves(3, -1344));
  EXPECT_EQ(round_trip(kKinds[5], input, 2, GlobalScaleRule::Multiply), halves(3, -5376));
  for (const double bad : {0.0, -1.0, double{INFINITY}, double{NAN}}) {
    for (const QuantizeSpec& spec : {kKinds[1], kKinds[5]}) {
      EXPECT_THAT(round_trip(spec, input, bad), Each(testing::IsNan())) << spec.format << bad;
    }
  }
}

TEST_P(QuantizePlans, AnyTensorScaleAndRuleGivesTheReferencesBits) {
  Random random(3);
  for (int trial = 0; trial < 90; ++trial) {
    const QuantizeSpec& spec = kKinds[trial % 2 == 0 ? 1 : 5];
    const TensorView input = awkward_values(random, DType::F32, {9, 64}, 40);
    const GlobalScaleRule rule = random.pick({GlobalScaleRule::Multiply, GlobalScaleRule::Divide});
    std::optional<double> given;
    if (trial % 3 > 0) given = std::ldexp(random.between(64, 127), random.between(-155, 121));
    ASSERT_TRUE(same_bits(run_on(stream(), spec, input, given, rule),
                          run_on(Context::host().create_stream(), spec, input, given, rule)))
        << trial;
  }
}

TEST_P(QuantizePlans, WritesStridedOutputsAndNothingBetween) {
  const TensorView input = Random(4).normal(DType::BF16, {130, 200});
  for (const QuantizeSpec& spec : {kKinds[2], kKinds[3]}) {
    const QuantizePlan plan(stream(), for_input(spec, input));
    const MatrixView expected = quantize(plain(input), spec.format, {.span = spec.span});
    const TensorView codes = stream().allocate(DType::U8, {131, 208});
    stream().fill_bytes(codes, 0xAB);
    const MatrixView output{
        spec.format, codes.slice(0, 0, 130).slice(1, 0, 200),
        place(stream(), by_columns(filled(DType::F32, expected.scales.shape, 0)))};
    plan.execute(stream(), {to_device(stream(), input), output});

    MatrixView stored = output;
    stored.scales.strides = {2, 1};
    EXPECT_TRUE(same_bits(fetch(stream(), stored),
                          {spec.format, expected.codes, by_columns(expected.scales)}));
    stream().fill_bytes(output.codes, 0xAB);
    EXPECT_EQ(bytes_of(to_host(stream(), codes)), Bytes(codes.size(), 0xAB));
  }
}

TEST_P(QuantizePlans, AGraphFollowsItsInputWithOrWithoutDependentLaunch) {
  const bool was_enabled = dependent_launch_enabled();
  for (const bool enabled : {true, false}) {
    set_dependent_launch(enabled);
    const TensorView values = stream().allocate(DType::BF16, {200, 256});
    const Graph graph = [&] {
      const QuantizePlan plan(stream(), {.format = WeightFormat::NVFP4,
                                         .k = 256,
                                         .max_rows = 300,
                                         .scale_layout = ScaleLayout::Swizzled});
      const DequantizePlan back(stream(), {WeightFormat::NVFP4});
      const MatrixView rounded = slice_rows(plan.allocate_output(300), 0, 200);
      return stream().capture([&] {
        for (int round = 0; round < 2; ++round) {
          plan.execute(stream(), {values, rounded});
          back.execute(stream(), {rounded, values});
        }
      });
    }();
    // Under the first one's scale, the second would be zero.
    for (const double value : {3e9, 3e-9}) {
      stream().fill(values, value);
      graph.launch(stream());
      EXPECT_EQ(bytes_of(to_host(stream(), values)),
                bytes_of(filled(DType::BF16, {200, 256}, value)));
    }
  }
  set_dependent_launch(was_enabled);
}

TEST_P(QuantizePlans, RefusesBadSpecs) {
  const auto refuses = [&](const QuantizeSpec& spec, const char* text) {
    EXPECT_THAT([&] { QuantizePlan(stream(), spec); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({WeightFormat::FP8, 0, 1}, "k: expected 1 to 2^30, got 0");
  refuses({WeightFormat::FP8, 1, 0}, "max_rows: expected 1 to 2^30");
  refuses({WeightFormat::FP8, 1 << 30, 1 << 30}, "at most 2^40 values");
  refuses({WeightFormat::INT4, 128, 1}, "format: expected nvfp4");
  refuses({WeightFormat::MXFP8, 48, 1}, "expected K to be a multiple of 32");
  refuses({WeightFormat::FP8, 1, 1, DType::E4M3}, "input: expected bf16, f16 or f32");
  refuses({.k = 1, .max_rows = 1, .given_scale = true}, "given_scale: expected nvfp4, or fp8 with");
}

TEST_P(QuantizePlans, RefusesBadOperands) {
  const TensorView input = stream().allocate(DType::BF16, {4, 256});
  const auto refuses = [&](const QuantizeSpec& spec, const char* text,
                           const std::function<void(TensorView&, MatrixView&)>& spoil) {
    const QuantizePlan plan(stream(), for_input(spec, input));
    QuantizeOperands operands{input, plan.allocate_output(4)};
    spoil(operands.input, operands.output);
    EXPECT_THAT([&] { plan.execute(stream(), operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses(kKinds[0], "input: expected bf16[rows, 256]",
          [](auto& in, auto&) { in.dtype = DType::F16; });
  refuses(kKinds[0], "input: expected at most 4 rows", [](auto& in, auto&) { in.shape[0] = 5; });
  refuses(kKinds[0], "output: expected fp8[3, 256]", [](auto& in, auto&) { in.shape[0] = 3; });
  refuses(kKinds[0], "output.scales: expected f32[4, 1]",
          [](auto&, auto& out) { out.scales.shape[0] = 1; });
  refuses(kKinds[0], "overlaps input", [](auto& in, auto& out) { out.codes.data = in.data; });
  refuses(kKinds[0], "overlaps output.codes",
          [](auto&, auto& out) { out.scales.data = out.codes.data; });
  refuses(kKinds[2], "do not overlap", [](auto&, auto& out) { out.scales.strides = {1, 3}; });
  refuses(kKinds[4], "output.scales: expected writable",
          [](auto&, auto& out) { out.scales.read_only = true; });
  refuses(kKinds[5], "output.global_scale: expected one f32",
          [](auto&, auto& out) { out.global_scale = {}; });
}

using QuantizeOnGpu = OnGpu;

TEST_F(QuantizeOnGpu, RowsPast2To31ValuesMatchASmallRun) {
  constexpr int64_t kRows = (1 << 21) + 256;
  const TensorView tail = Random(5).normal(DType::BF16, {128, 1024});
  const TensorView values = stream().allocate(DType::BF16, {kRows, 1024});
  const TensorView last = values.slice(0, kRows - 128, kRows);
  const TensorView id = stream().allocate(DType::I64, {1});
  stream().fill(id, kRows - 128);
  for (const QuantizeSpec& spec : kKinds) {
    stream().fill(values, 0.5);
    stream().copy_blocking(last, tail);
    const QuantizePlan plan(stream(), for_input(spec, values));
    const MatrixView output = plan.allocate_output(kRows);
    plan.execute(stream(), {values, output});
    DequantizePlan(stream(), {spec.format}).execute(stream(), {output, values});
    const TensorView expected =
        dequantize(quantize(plain(tail), spec.format, {.span = spec.span}), DType::BF16);
    EXPECT_TRUE(bytes_of(to_host(stream(), last)) == bytes_of(expected)) << spec.format;
    const TensorView first = values.slice(0, 0, 1);
    EmbeddingPlan(stream(), {spec.format}).execute(stream(), {output, id, first});
    EXPECT_EQ(bytes_of(to_host(stream(), first)), bytes_of(expected.slice(0, 0, 1))) << spec.format;
  }
}

}  // namespace
}  // namespace sluice::test
