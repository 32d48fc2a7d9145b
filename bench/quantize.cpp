#include "quantize.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr int64_t kWidth = 7168;

/// The inputs repeat, so the first rows have the largest magnitude of all.
void check_round_trip(const Stream& stream, const QuantizeSpec& spec, const TensorView& input,
                      const TensorView& output) {
  const int64_t rows = std::min<int64_t>(input.shape[0], 256);
  const MatrixView plain{.codes = to_host(stream, input.slice(0, 0, rows))};
  const TensorView expected =
      dequantize(quantize(plain, spec.format, {.span = spec.span}), DType::BF16);
  const TensorView actual = to_host(stream, output.slice(0, 0, rows));
  if (std::memcmp(actual.data, expected.data, actual.size_bytes()) != 0) {
    throw std::runtime_error(concat("wrong values after quantising ", input, " to ", spec.format));
  }
}

}  // namespace

void run_quantize_suite(const Stream& stream, Report& report) {
  using enum WeightFormat;
  const std::vector formats{FP8, FP8Block, MXFP8, MXFP4, NVFP4};
  const std::vector<int64_t> row_counts{1, 256, 8192};
  report.expect(std::ssize(formats) * std::ssize(row_counts));
  for (const int64_t rows : row_counts) {
    const int copies = std::min(rotation_count(2 * rows * kWidth), 128);
    const TensorView inputs = random_activations(stream, DType::BF16, copies * rows, kWidth);
    const TensorView outputs = stream.allocate(DType::BF16, inputs.shape);
    const auto part = [&](const TensorView& all, int copy) {
      return all.slice(0, copy * rows, (copy + 1) * rows);
    };
    const double copy_us = time_us(
        stream, copies, [&](int copy) { stream.copy(part(outputs, copy), part(inputs, copy)); });

    for (const WeightFormat format : formats) {
      const QuantizePlan forth(stream, {.format = format, .k = kWidth, .max_rows = rows});
      const DequantizePlan back(stream, {format});
      std::vector<MatrixView> quantized;
      while (std::ssize(quantized) < copies) quantized.push_back(forth.allocate_output(rows));
      const double us = time_us(stream, copies, [&](int copy) {
        forth.execute(stream, {part(inputs, copy), quantized[copy]});
      });
      const double back_us = time_us(stream, copies, [&](int copy) {
        back.execute(stream, {quantized[copy], part(outputs, copy)});
      });
      check_round_trip(stream, forth.spec(), part(inputs, 0), part(outputs, 0));
      report.add({{"suite", "quantize"},
                  {"format", name(format)},
                  {"m", rows},
                  {"k", kWidth},
                  {"us", us},
                  {"dequantize_us", back_us},
                  {"peers", {{"copy", copy_us}}}});
    }
  }
}

}  // namespace sluice::bench
