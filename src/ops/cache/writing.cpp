#include "ops/cache/writing.hpp"

#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"

namespace sluice::cache {

device::cache::Part part_of(const device::cache::Heads& input, const device::cache::Heads& output,
                            DType stored, const TensorView& norm, std::optional<float> scale) {
  return {input,
          output,
          norm.data,
          float_type(norm.dtype),
          1 / scale.value_or(1),
          !scale && stored == DType::E4M3};
}

Values read(DType dtype, const void* data, int64_t count) {
  Values values(count);
  decode(dtype, data, values);
  return values;
}

void normalize(std::span<double> head, double epsilon) {
  const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(head.size()) + epsilon);
  for (double& value : head) value /= rms;
}

void normalize(std::span<double> head, const TensorView& norm, double epsilon) {
  if (!norm.is_set()) return;
  normalize(head, epsilon);
  const Values weights = read(norm.dtype, norm.data, std::ssize(head));
  for (size_t i = 0; i < head.size(); ++i) head[i] *= weights[i];
}

Values angles_of(const device::cache::WriteArguments& arguments, const TensorView& cos_sin,
                 int64_t token) {
  if (!cos_sin.is_set()) return {};
  const int position = arguments.positions[token];
  if (!arguments.can_rotate(position, arguments.slots[token])) return {};
  return read(cos_sin.dtype, row_start(cos_sin, position), cos_sin.shape[1]);
}

void rotate(std::span<double> head, const Values& cos_sin, bool interleaved) {
  const size_t pairs = cos_sin.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    double& first = head[interleaved ? 2 * pair : pair];
    double& second = head[interleaved ? 2 * pair + 1 : pairs + pair];
    const double cos = cos_sin[pair];
    const double sin = cos_sin[pairs + pair];
    std::tie(first, second) = std::pair(first * cos - second * sin, first * sin + second * cos);
  }
}

void store(const device::cache::WriteArguments& arguments, const device::cache::Part& part,
           DType stored, int slot, int64_t head, Values row, std::optional<float> scale) {
  for (double& value : row) {
    value /= scale.value_or(1);
    if (part.must_fit && std::abs(value) > device::cache::kMostThatFits) {
      report(arguments.status, device::Fault::Saturation);
    }
  }
  encode(stored, row, part.output.at(slot / arguments.page_size, slot % arguments.page_size, head));
}

float quantize_block(std::span<const double> values, uint8_t* codes) {
  double scale = 0x1p-127;
  for (const double value : values) {
    if (!std::isfinite(value)) scale = NAN;
    while (std::abs(value) >= 448 * scale) scale *= 2;
  }
  Values scaled(values.begin(), values.end());
  for (double& value : scaled) value /= scale;
  encode(DType::E4M3, scaled, codes);
  return static_cast<float>(scale);
}

}  // namespace sluice::cache
