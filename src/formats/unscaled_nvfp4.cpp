#include "formats/unscaled_nvfp4.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "formats/quantized_layout.hpp"

namespace sluice {
namespace {

constexpr int kUnscaledBlock = 16;
constexpr int kFiniteScaleBytes = 127;
constexpr float kLargestUnscaled = 448 * 6;
/// Normal weights of this RMS have a relative error of 0.104, and from 0.014 up less than the 0.095
/// that they have with a global scale.
constexpr double kLeastUnscaledRms = 0x1p-7;
constexpr int kScalesTried = 4;

/// Calls `visit(row, values)` on any thread.
template <class Visitor>
void for_each_decoded_row(const MatrixView& plain, const Visitor& visit) {
  parallel_rows(plain.n(), plain.k(), [&](int64_t begin, int64_t end) {
    std::vector<double> values(plain.k());
    for (int64_t row = begin; row < end; ++row) {
      decode(plain.codes.dtype, row_start(plain.codes, row), values);
      visit(row, values);
    }
  });
}

/// By byte, so in rising order.
std::array<double, kFiniteScaleBytes> e4m3_scale_values() {
  std::array<uint8_t, kFiniteScaleBytes> bytes{};
  std::iota(bytes.begin(), bytes.end(), 0);
  std::array<double, kFiniteScaleBytes> values{};
  decode(DType::E4M3, bytes.data(), values);
  return values;
}

/// The largest E4M3 byte that stands for no more than `value`.
int e4m3_byte_below(float value) {
  return value < 0x1p-6F ? static_cast<int>(value * 0x1p9F)
                         : (std::bit_cast<int32_t>(value) >> 20) - (127 - 7) * 8;
}

/// Of the scales from the usual one up, that with the least squared error.
int best_scale_byte(std::span<const double> block, std::span<const double> scales) {
  double largest = 0;
  for (const double value : block) largest = std::max(largest, std::abs(value));
  const int first = std::clamp(e4m3_byte_below(static_cast<float>(largest / 6)), 1,
                               kFiniteScaleBytes - kScalesTried);
  std::array<float, kScalesTried> tried{};
  std::copy_n(scales.begin() + first, kScalesTried, tried.begin());
  std::array<float, kScalesTried> errors{};
  for (const double value : block) {
    const auto magnitude = static_cast<float>(std::abs(value));
#pragma omp simd
    for (int i = 0; i < kScalesTried; ++i) {
      // E2M1 has two codes a binade from 1 up. Adding 2^22 times the binade rounds to them.
      const int32_t bits =
          std::min(std::bit_cast<int32_t>(magnitude / tried[i]), std::bit_cast<int32_t>(6.0F));
      const auto offset = std::bit_cast<float>((std::max(bits >> 23, 127) + 22) << 23);
      const float error = (std::bit_cast<float>(bits) + offset - offset) * tried[i] - magnitude;
      errors[i] += error * error;
    }
  }
  return first + static_cast<int>(std::ranges::min_element(errors) - errors.begin());
}

}  // namespace

void UnscaledNvfp4Fit::add(const MatrixView& band) {
  largest_ = std::max(largest_, largest_magnitude(band));
  std::vector<double> by_row(band.n());
  for_each_decoded_row(band, [&](int64_t row, const std::vector<double>& values) {
    by_row[row] = std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
  });
  squares_ = std::accumulate(by_row.begin(), by_row.end(), squares_);
  count_ += band.codes.size();
}

bool UnscaledNvfp4Fit::fits() const {
  return largest_ == 0 || (largest_ <= kLargestUnscaled &&
                           std::sqrt(squares_ / static_cast<double>(count_)) >= kLeastUnscaledRms);
}

MatrixView quantize_unscaled_nvfp4(const MatrixView& plain) {
  static const auto scales = e4m3_scale_values();
  MatrixView result = QuantizedLayout{WeightFormat::NVFP4, plain.k(), ScaleSpan::Row}.allocate(
      plain.n(), allocate_host_tensor);
  *static_cast<float*>(result.global_scale.data) = 1;
  for_each_decoded_row(plain, [&](int64_t row, std::vector<double>& values) {
    uint8_t* bytes = row_start(result.scales, row);
    for (size_t first = 0; first < values.size(); first += kUnscaledBlock) {
      const std::span block = std::span(values).subspan(first, kUnscaledBlock);
      const int byte = best_scale_byte(block, scales);
      *bytes++ = byte;
      for (double& value : block) value /= scales[byte];
    }
    encode(DType::E2M1, values, row_start(result.codes, row));
  });
  return result;
}

}  // namespace sluice
