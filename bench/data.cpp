#include "data.hpp"

#include <algorithm>
#include <random>
#include <vector>

#include "timing.hpp"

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
  encode(dtype, std::span(values).first(pattern.size()), pattern.data);
  repeat(stream, vector, pattern);
  return vector.reshape({rows, columns});
}

MatrixView random_weight(WeightFormat format, int64_t n, int64_t k) {
  const Dims blocks{n, k / scale_block(format)};
  return {.format = format,
          .codes = random_bytes({n, k / 2}, 0, 255),
          // From 2^-6 to about 2^-3, as E4M3 and as E8M0.
          .scales = format == WeightFormat::NVFP4 ? random_bytes(blocks, 0x08, 0x20)
                                                  : random_bytes(blocks, 121, 124)};
}

int64_t stored_bytes(const MatrixView& matrix) {
  return matrix.codes.size_bytes() + matrix.scales.size_bytes();
}

std::vector<PackedWeight> rotated_weights(const Stream& stream, const MatrixView& matrix,
                                          const PackOptions& options) {
  MatrixView uploaded = matrix;
  uploaded.codes = to_device(stream, matrix.codes);
  uploaded.scales = to_device(stream, matrix.scales);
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

LinearError check_samples(const Stream& stream, const TensorView& input, const MatrixView& weight,
                          const TensorView& output) {
  constexpr int kPatches = 4;
  const int64_t height = std::min<int64_t>(input.shape[0], 4);
  const int64_t width = std::min<int64_t>(weight.n(), 32);
  std::mt19937_64 random(input.shape[0]);
  const auto start = [&](int patch, int64_t last) {
    return patch < 2 ? patch * last : static_cast<int64_t>(random() % (last + 1));
  };
  LinearError worst;
  for (int patch = 0; patch < kPatches; ++patch) {
    const int64_t row = start(patch, input.shape[0] - height);
    const int64_t column = start(patch, weight.n() - width);
    MatrixView channels = weight;
    channels.codes = weight.codes.slice(0, column, column + width);
    channels.scales = weight.scales.slice(0, column, column + width);
    const TensorView inputs = to_host(stream, input.slice(0, row, row + height));
    const TensorView outputs =
        to_host(stream, output.slice(0, row, row + height).slice(1, column, column + width));
    LinearError error = check_linear({.input = inputs, .weight = channels, .output = outputs});
    error.worst_row += row;
    error.worst_column += column;
    if (error.worst_share_of_bound >= worst.worst_share_of_bound) worst = error;
  }
  return worst;
}

}  // namespace sluice::bench
