#include "ops/linear_fixture.hpp"

namespace sluice::test {

MatrixView random_matrix(Random& random, WeightFormat format, int64_t n, int64_t k) {
  const auto bytes = [&](int64_t columns, int first, int last) {
    return generate_bytes({n, columns}, [&](int64_t) { return random.between(first, last); });
  };
  MatrixView matrix{.format = format, .codes = bytes(k / 2, 0, 255)};
  if (format == WeightFormat::MXFP4) {
    matrix.scales = bytes(k / 32, 120, 128);
    return matrix;
  }
  matrix.scales = bytes(k / 16, 0x20, 0x48);
  matrix.global_scale = filled(DType::F32, {}, random.pick({0.37, 3.1}));
  matrix.global_scale_rule = random.pick({GlobalScaleRule::Multiply, GlobalScaleRule::Divide});
  return matrix;
}

void expect_within_bound(const TensorView& input, const MatrixView& matrix, const TensorView& bias,
                         const TensorView& output) {
  const LinearError error =
      check_linear({.input = input, .weight = matrix, .bias = bias, .output = output});
  EXPECT_LE(error.worst_share_of_bound, 1)
      << "at [" << error.worst_row << ", " << error.worst_column << "] of " << output << ", from "
      << input << " by " << matrix.format;
}

LinearPlan OnEveryPath::make_plan(const PackedWeight& weight, int64_t max_rows,
                                  std::optional<DType> output) const {
  return {stream(),
          {.weight = weight.spec(),
           .max_rows = max_rows,
           .output = output,
           .portable = GetParam().portable}};
}

TensorView OnEveryPath::multiply(const TensorView& input, const MatrixView& matrix,
                                 const Call& call) const {
  const int64_t rows = input.shape[0];
  const PackedWeight weight = pack(stream(), matrix, {.activation = input.dtype});
  const LinearPlan plan =
      make_plan(weight, std::max({call.max_rows, rows, int64_t{1}}), call.output);

  const auto poisoned = [&](DType dtype, int64_t columns) {
    TensorView frame = stream().allocate(dtype, {rows + 2, columns});
    stream().fill_bytes(frame, 0xFF);
    return frame;
  };
  const auto inside = [&](const TensorView& frame, int64_t first, int64_t columns) {
    return frame.slice(0, 1, rows + 1).slice(1, first, first + columns);
  };
  const TensorView x = inside(poisoned(input.dtype, matrix.k() + call.input_gap), 0, matrix.k());
  stream().copy_blocking(x, input);
  const TensorView frame = poisoned(call.output.value_or(input.dtype),
                                    call.output_offset + matrix.n() + call.output_gap);
  const TensorView y = inside(frame, call.output_offset, matrix.n());
  const TensorView bias = call.bias.is_set() ? to_device(stream(), call.bias) : TensorView{};
  plan.execute(stream(), {.input = x, .weight = weight, .bias = bias, .output = y});

  TensorView output = to_host(stream(), y);
  stream().fill_bytes(y, 0xFF);
  EXPECT_TRUE(bytes_of(to_host(stream(), frame)) == std::vector<uint8_t>(frame.size_bytes(), 0xFF))
      << "written outside " << y;
  return output;
}

void OnEveryPath::expect_right(const TensorView& input, const MatrixView& matrix,
                               const Call& call) const {
  expect_within_bound(input, matrix, call.bias, multiply(input, matrix, call));
}

}  // namespace sluice::test
