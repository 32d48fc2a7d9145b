#include "ops/linear_fixture.hpp"

#include <algorithm>

#include "ops/linear/schedule.hpp"
#include "ops/linear/spec.hpp"
#include "weights/pack/weight_spec.hpp"
#include "weights/stored/stored.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;

DType activation_of(const LinearResult& product) {
  return product.input.is_set() ? product.input.dtype : code_dtype(product.quantized_input.format);
}

Dims float_scale_shape(WeightFormat format, int64_t n, int64_t k, bool is_input) {
  return format == FP8 ? Dims{n} : Dims{is_input ? n : ceil_div(n, 128), ceil_div(k, 128)};
}

}  // namespace

TensorView run_linear(const Stream& stream, bool portable, const LinearResult& product,
                      const Call& call) {
  const TensorView& input = input_rows(product);
  const int64_t rows = input.shape[0];
  const PackedWeight weight =
      pack(stream, product.weights, {activation_of(product), product.gating});
  const bool gated = product.gating != Gating::None;
  const LinearSpec spec{.weight = weight.spec(),
                        .max_rows = std::max({call.max_rows, rows, int64_t{1}}),
                        .output = call.output,
                        .gate = gate_for(product.gating, product.gate),
                        .portable = portable,
                        .soft_cap = product.soft_cap,
                        .batch_invariant = call.batch_invariant};

  const auto poisoned = [&](DType dtype, int64_t columns) {
    TensorView frame = stream.allocate(dtype, {rows + 2, columns});
    stream.fill_bytes(frame, 0xFF);
    return frame;
  };
  const auto inside = [&](const TensorView& frame, int64_t first, int64_t columns) {
    return frame.slice(0, 1, rows + 1).slice(1, first, first + columns);
  };
  const auto optional_copy = [&](const TensorView& view) {
    return view.is_set() ? to_device(stream, view) : view;
  };
  const int64_t length = input.shape[1];
  const TensorView x =
      inside(poisoned(input.dtype, round_up(length, 16) + 16 * call.input_gap), 0, length);
  stream.copy_blocking(x, input);
  const int64_t width = weight.spec().n / (gated ? 2 : 1);
  const TensorView frame =
      poisoned(output_type(spec), call.output_offset + width + call.output_gap);
  LinearOperands operands{.weight = weight,
                          .bias = optional_copy(product.bias),
                          .residual = optional_copy(product.residual),
                          .output = inside(frame, call.output_offset, width),
                          .alpha = product.alpha,
                          .beta = product.beta};
  if (call.output == DType::E4M3) operands.output_scale = product.output_scale;
  if (product.input.is_set()) {
    operands.input = x;
  } else {
    operands.quantized_input = upload(stream, product.quantized_input);
    operands.quantized_input.codes = x;
    if (rows % 2 == 1)
      operands.quantized_input.global_scale = optional_copy(product.quantized_input.global_scale);
  }
  if (call.in_place && product.residual.is_set()) {
    stream.copy(operands.output, operands.residual);
    operands.residual = operands.output;
  }
  if (call.tiling) {
    execute_with_tiling(stream, spec, *call.tiling, call.multiprocessors, operands);
  } else {
    LinearPlan(stream, spec).execute(stream, operands);
  }

  TensorView output = to_host(stream, operands.output);
  stream.fill_bytes(operands.output, 0xFF);
  EXPECT_TRUE(bytes_of(to_host(stream, frame)) == std::vector<uint8_t>(frame.size_bytes(), 0xFF))
      << "written outside " << operands.output;
  return output;
}

const std::vector<Pairing>& all_pairings() {
  static const std::vector<Pairing> pairings = [] {
    std::vector<Pairing> all;
    for (const WeightFormat format : {NVFP4, MXFP4, INT4, FP8, FP8Block, MXFP8}) {
      all.push_back({format, DType::BF16});
      all.push_back({format, DType::F16});
    }
    for (const WeightFormat format : {NVFP4, FP8, FP8Block, MXFP8, BF16, F16, F32}) {
      all.push_back({format, code_dtype(format)});
    }
    for (const WeightFormat format : {NVFP4, MXFP4, INT4}) all.push_back({format, DType::E4M3});
    return all;
  }();
  return pairings;
}

std::vector<Path> all_paths() {
  return {{"Host", Device::host(), false},
          {"Gpu", Device::cuda(0), false},
          {"GpuPortable", Device::cuda(0), true}};
}

std::vector<Path> all_paths_and_pairings() {
  std::vector<Path> paths;
  for (const Pairing pairing : all_pairings()) {
    std::vector<Path> own = all_paths();
    if (takes_microscaled_input({.format = pairing.format, .activation = pairing.activation}))
      own.push_back({"GpuBlockScaled", Device::cuda(0), false, {}, true});
    for (Path path : own) {
      path.name += concat("_", pairing.format, "_", pairing.activation);
      std::erase(path.name, '-');
      path.pairing = pairing;
      paths.push_back(path);
    }
  }
  return paths;
}

std::ostream& operator<<(std::ostream& out, Pairing pairing) {
  return out << pairing.format << " by " << pairing.activation;
}

MatrixView random_matrix(Random& random, WeightFormat format, int64_t n, int64_t k,
                         int64_t group_size) {
  const auto bytes = [&](const Dims& shape, int first, int last) {
    return generate_bytes(shape, [&](int64_t) { return random.between(first, last); });
  };
  const auto floats = [&](const Dims& shape, double unit) {
    return generate(random.pick({DType::F32, DType::BF16, DType::F16}), shape,
                    [&](int64_t) { return unit * random.between(100, 1000) / 777; });
  };
  MatrixView matrix{.format = format};
  if (is_plain(format)) {
    matrix.codes = random.normal(code_dtype(format), {n, k});
  } else if (format == INT4) {
    matrix.group_size = group_size;
    matrix.codes = bytes({n, k / 2}, 0, 255).reinterpret(DType::I32, {n, k / 8});
    matrix.scales = floats({n, ceil_div(k, group_size)}, 0.2);
    const Dims zeros{ceil_div(n, 8), ceil_div(k, group_size)};
    matrix.zeros = bytes({zeros[0], 4 * zeros[1]}, 0, 255).reinterpret(DType::I32, zeros);
  } else if (code_dtype(format) == DType::E2M1) {
    matrix.codes = bytes({n, k / 2}, 0, 255);
    matrix.scales = format == MXFP4 ? bytes({n, k / 32}, 120, 128) : bytes({n, k / 16}, 0x20, 0x48);
  } else {
    matrix.codes = generate_bytes({n, k}, [&](int64_t) {
      return random.between(0, 0x7E) | random.pick({0, 0x80});
    });
    matrix.scales = format == MXFP8 ? bytes({n, k / 32}, 114, 121)
                                    : floats(float_scale_shape(format, n, k, false), 0.01);
  }
  if (format == NVFP4) {
    matrix.global_scale = filled(DType::F32, {}, random.pick({0.37, 3.1}));
    matrix.global_scale_rule = random.pick({GlobalScaleRule::Multiply, GlobalScaleRule::Divide});
  }
  return matrix;
}

MatrixView integer_matrix(Random& random, WeightFormat format, int64_t n, int64_t k, bool is_input,
                          int64_t group_size) {
  MatrixView matrix = random_matrix(random, format, n, k, group_size);
  matrix.global_scale = {};
  if (bit_width(code_dtype(format)) >= 8 && format != INT4) {
    matrix.codes =
        generate(code_dtype(format), {n, k}, [&](int64_t) { return random.between(-3, 3); });
  }
  if (is_microscaled(format)) {
    matrix.scales = generate_bytes(matrix.scales.shape, [&](int64_t) {
      return format == NVFP4 ? random.pick({0x38, 0x40}) : random.pick({127, 128});
    });
  } else if (!is_plain(format)) {
    matrix.scales =
        generate(DType::F32,
                 format == INT4 ? matrix.scales.shape : float_scale_shape(format, n, k, is_input),
                 [&](int64_t) { return random.between(1, 2); });
  }
  return matrix;
}

MatrixView matrix_for(Random& random, const WeightSpec& spec, bool integers) {
  MatrixView matrix =
      integers ? integer_matrix(random, spec.format, spec.n, spec.k, false, spec.group_size)
               : random_matrix(random, spec.format, spec.n, spec.k, spec.group_size);
  if (!spec.act_order) return matrix;
  matrix.group_index = host_tensor(DType::I32, {spec.k});
  const std::span groups(static_cast<int32_t*>(matrix.group_index.data), spec.k);
  for (int64_t column = 0; column < spec.k; ++column) groups[column] = column / spec.group_size;
  std::ranges::shuffle(groups, std::mt19937(random.between(0, 1000)));
  return matrix;
}

int64_t k_multiple(WeightFormat format) {
  return is_microscaled(format) ? scale_block(format) : format == INT4 ? 8 : 1;
}

const std::vector<WeightSpec>& all_weight_kinds() {
  static const std::vector<WeightSpec> kinds = [] {
    std::vector<WeightSpec> all;
    for (const auto [format, activation] : all_pairings()) {
      WeightSpec kind{.format = format, .activation = activation};
      if (format == INT4 && is_w4a8(kind)) {
        for (kind.group_size = 32; kind.group_size <= 64; kind.group_size *= 2) all.push_back(kind);
      } else if (format == INT4) {
        for (kind.group_size = 16; kind.group_size <= 64; kind.group_size *= 2) all.push_back(kind);
        kind.act_order = true;
      }
      all.push_back(kind);
    }
    return all;
  }();
  return kinds;
}

void add_input(Random& random, LinearResult& product, DType activation, int64_t rows,
               bool integers) {
  const WeightFormat format =
      input_format({.format = product.weights[0].format, .activation = activation});
  const int64_t k = product.weights[0].k();
  if (bit_width(activation) > 8) {
    product.input =
        integers ? generate(activation, {rows, k}, [&](int64_t) { return random.between(-3, 3); })
                 : random.normal(activation, {rows, k});
  } else if (integers) {
    product.quantized_input = integer_matrix(random, format, rows, k, true);
  } else {
    MatrixView& input = product.quantized_input = random_matrix(random, format, rows, k);
    if (is_microscaled(format)) return;
    const Dims shape =
        format == FP8 && random.coin() ? Dims{1} : float_scale_shape(format, rows, k, true);
    input.scales =
        generate(DType::F32, shape, [&](int64_t) { return 1e-5 * random.between(100, 1000); });
  }
}

TensorView reference_output(const LinearResult& product, DType output) {
  return run_linear(Context::host().create_stream(), false, product, {.output = output});
}

void expect_within_bound(const LinearResult& result) {
  const LinearError error = check_linear(result);
  EXPECT_LE(error.worst_share_of_bound, 1)
      << "at [" << error.worst_row << ", " << error.worst_column << "] of " << result.output << ", "
      << Pairing{result.weights[0].format, activation_of(result)} << ", K "
      << result.weights[0].k();
}

LinearPlan OnEveryPath::make_plan(const PackedWeight& weight, int64_t max_rows,
                                  std::optional<DType> output) const {
  return {stream(),
          {.weight = weight.spec(),
           .max_rows = max_rows,
           .output = output,
           .portable = GetParam().portable}};
}

TensorView OnEveryPath::multiply(const LinearResult& product, const Call& call) const {
  return run_linear(stream(), GetParam().portable, product, call);
}

void OnEveryPath::expect_right(LinearResult product, const Call& call) const {
  product.output = multiply(product, call);
  expect_within_bound(product);
}

}  // namespace sluice::test
