#include "data.hpp"

#include <algorithm>
#include <random>
#include <vector>

#include "timing.hpp"
#include "weights/pack/weight_spec.hpp"
#include "weights/stored/stored.hpp"

namespace sluice::bench {
namespace {

TensorView host_tensor(DType dtype, const Dims& shape) {
  return Context::host().create_stream().allocate(dtype, shape);
}

/// Fills a vector by repeating `pattern`. Its length is prime, so that no two rows are alike.
void repeat(const Stream& stream, const TensorView& vector, const TensorView& pattern) {
  int64_t filled = std::min(vector.size(), pattern.size());
  stream.copy_blocking(vector.slice(0, 0, filled), pattern.slice(0, 0, filled));
  for (; filled < vector.size(); filled *= 2) {
    const int64_t count = std::min(filled, vector.size() - filled);
    stream.copy(vector.slice(0, filled, filled + count), vector.slice(0, 0, count));
  }
}

constexpr int64_t kPatternLength = 1'000'003;

TensorView random_bytes(const Dims& shape, int first, int last) {
  std::minstd_rand random(first + 1);
  std::uniform_int_distribution<int> distribution(first, last);
  std::vector<uint8_t> pattern(std::min(kPatternLength, element_count(shape)));
  for (uint8_t& byte : pattern) byte = distribution(random);
  const TensorView bytes = host_tensor(DType::U8, {element_count(shape)});
  repeat(Context::host().create_stream(), bytes,
         TensorView::contiguous(pattern.data(), DType::U8, {std::ssize(pattern)}));
  return bytes.reshape(shape);
}

TensorView random_scales(DType dtype, const Dims& shape) {
  const TensorView bytes = random_bytes(shape, 16, 255);
  std::vector<double> values(bytes.size());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = 1e-5 * static_cast<uint8_t*>(bytes.data)[i];
  TensorView scales = host_tensor(dtype, shape);
  encode(dtype, values, scales.data);
  return scales;
}

}  // namespace

TensorView random_activations(const Stream& stream, DType dtype, int64_t rows, int64_t columns) {
  static const std::vector<double> values = [] {
    std::mt19937 random(1);
    std::normal_distribution<double> distribution;
    std::vector<double> drawn(kPatternLength);
    for (double& value : drawn) value = distribution(random);
    return drawn;
  }();
  const TensorView vector = stream.allocate(dtype, {element_count({rows, columns})});
  const TensorView pattern = host_tensor(dtype, {std::min(kPatternLength, vector.size())});
  std::vector<double> scaled(values.begin(), values.begin() + pattern.size());
  for (double& value : scaled) value *= dtype == DType::E4M3 ? 128 : 1;  // As a quantiser would.
  encode(dtype, scaled, pattern.data);
  repeat(stream, vector, pattern);
  return vector.reshape({rows, columns});
}

MatrixView random_weight(WeightFormat format, int64_t n, int64_t k) {
  MatrixView matrix{.format = format};
  if (format == WeightFormat::INT4) {
    require(k % 8 == 0, "shape: expected K to be a multiple of 8 for int4, got ", k);
    matrix.group_size = 128;
    const int64_t groups = ceil_div(k, matrix.group_size);
    matrix.codes = random_bytes({n, k / 2}, 0, 255).reinterpret(DType::I32, {n, k / 8});
    matrix.scales = random_scales(DType::BF16, {n, groups});
    matrix.zeros = random_bytes({ceil_div(n, 8), 4 * groups}, 0x66, 0x99)
                       .reinterpret(DType::I32, {ceil_div(n, 8), groups});
    return matrix;
  }
  matrix.codes =
      code_dtype(format) == DType::E2M1
          ? random_bytes({n, k / 2}, 0, 255)
          : random_activations(Context::host().create_stream(), code_dtype(format), n, k);
  const Dims blocks{n, k / scale_block(format)};
  if (format == WeightFormat::NVFP4) {
    matrix.scales = random_bytes(blocks, 0x08, 0x20);
  } else if (is_microscaled(format)) {
    matrix.scales = random_bytes(blocks, 121, 124);
  } else if (format == WeightFormat::FP8) {
    matrix.scales = random_scales(DType::F32, {n});
  } else if (format == WeightFormat::FP8Block) {
    matrix.scales = random_scales(DType::F32, {ceil_div(n, kFp8Block), ceil_div(k, kFp8Block)});
  }
  return matrix;
}

TimedFormat TimedFormat::parse(std::string_view name) {
  const bool is_w4a8 = name.ends_with(kW4A8Suffix);
  if (is_w4a8) name.remove_suffix(kW4A8Suffix.size());
  return {parse_weight_format(name), is_w4a8};
}

DType TimedFormat::activation() const {
  if (is_w4a8) return DType::E4M3;
  const bool is_own =
      is_plain(weights) || weights == WeightFormat::FP8 || weights == WeightFormat::FP8Block;
  return is_own ? code_dtype(weights) : DType::BF16;
}

void require_memory(const Stream& stream, double bytes) {
  const int64_t memory = stream.context().properties().memory_bytes;
  if (bytes > memory) {
    fail(ErrorCode::OutOfMemory, "shape: expected a case that fits in ", memory / 1e9,
         " GB, got one that needs ", bytes / 1e9, " GB");
  }
}

LinearOperands random_operands(const Stream& stream, const PackedWeight& weight, int64_t rows) {
  const WeightSpec& spec = weight.spec();
  const bool is_fp8 = spec.activation == DType::E4M3;
  LinearOperands operands{
      .weight = weight,
      .output = stream.allocate(is_fp8 ? DType::BF16 : spec.activation, {rows, spec.n})};
  stream.fill_bytes(operands.output, 0xFF);
  const TensorView input =
      random_activations(stream, spec.activation, rows, round_up(spec.k, 16)).slice(1, 0, spec.k);
  if (is_fp8) {
    const Dims scales{rows,
                      input_format(spec) == WeightFormat::FP8 ? 1 : ceil_div(spec.k, kFp8Block)};
    operands.quantized_input = {input_format(spec), input,
                                to_device(stream, random_scales(DType::F32, scales))};
  } else {
    operands.input = input;
  }
  return operands;
}

int64_t stored_bytes(const MatrixView& matrix) {
  int64_t bytes = 0;
  for_each_part(matrix, [&](const char*, const TensorView& part) { bytes += part.size_bytes(); });
  return bytes;
}

std::vector<PackedWeight> rotated_weights(const Stream& stream, const MatrixView& matrix,
                                          const PackOptions& options) {
  const MatrixView uploaded = upload(stream, matrix);
  const size_t copies = stream.device().is_host() ? 1 : rotation_count(stored_bytes(matrix));
  std::vector<PackedWeight> weights;
  while (weights.size() < copies) weights.push_back(pack(stream, uploaded, options));
  return weights;
}

TensorView to_device(const Stream& stream, const TensorView& view) {
  TensorView copy = stream.allocate(view.dtype, view.shape);
  stream.copy_blocking(copy, view);
  return copy;
}

TensorView to_host(const Stream& stream, const TensorView& view) {
  TensorView copy = host_tensor(view.dtype, view.shape);
  stream.copy_blocking(copy, view);
  return copy;
}

LinearError check_samples(const Stream& stream, const LinearOperands& operands,
                          const MatrixView& weight) {
  constexpr int kPatches = 4;
  const int64_t rows = operands.output.shape[0];
  const int64_t height = std::min<int64_t>(rows, 4);
  std::mt19937_64 random(rows);
  const auto start = [&](int patch, int64_t last) {
    return patch < 2 ? patch * last : static_cast<int64_t>(random() % (last + 1));
  };
  LinearError worst;
  for (int patch = 0; patch < kPatches; ++patch) {
    const int64_t row = start(patch, rows - height);
    const int64_t column = start(patch, weight.n() - 1) / kFp8Block * kFp8Block;
    const int64_t end = std::min(column + kFp8Block, weight.n());
    LinearResult result{.weights = {slice_rows(weight, column, end)}};
    result.output =
        to_host(stream, operands.output.slice(0, row, row + height).slice(1, column, end));
    if (operands.input.is_set()) {
      result.input = to_host(stream, operands.input.slice(0, row, row + height));
    } else {
      result.quantized_input = slice_rows(operands.quantized_input, row, row + height);
      for_each_part(result.quantized_input,
                    [&](const char*, TensorView& part) { part = to_host(stream, part); });
    }
    LinearError error = check_linear(result);
    error.worst_row += row;
    error.worst_column += column;
    if (error.worst_share_of_bound >= worst.worst_share_of_bound) worst = error;
  }
  return worst;
}

}  // namespace sluice::bench
