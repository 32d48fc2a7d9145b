#include <vector>

#include "formats/host_matrix.hpp"
#include "formats/parallel_rows.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {
namespace {

constexpr int kCodes = 16;
constexpr int kScaleBytes = 256;

float decode_one(DType dtype, const void* element) {
  double value = 0;
  decode(dtype, element, {&value, 1});
  return static_cast<float>(value);
}

/// The value of every code under every scale byte.
std::vector<double> fp4_values(const MatrixView& matrix) {
  const float global =
      matrix.global_scale.is_set() ? decode_one(DType::F32, matrix.global_scale.data) : 1;
  const bool divides = matrix.global_scale_rule == GlobalScaleRule::Divide;
  std::vector<double> values;
  values.reserve(size_t{kScaleBytes} * kCodes);
  for (int byte = 0; byte < kScaleBytes; ++byte) {
    const float scale = decode_one(scale_dtype(matrix.format), &byte);
    const float step = divides ? scale / global : scale * global;
    for (int code = 0; code < kCodes; ++code) {
      values.push_back(decode_one(DType::E2M1, &code) * step);
    }
  }
  return values;
}

/// `Bits` is an integer as wide as the result's elements.
template <class Bits>
void dequantize_fp4(const MatrixView& matrix, const TensorView& result) {
  std::vector<Bits> table(size_t{kScaleBytes} * kCodes);
  encode(result.dtype, fp4_values(matrix), table.data());
  const int64_t blocks = matrix.scales.shape[1];
  const int block_bytes = scale_block(matrix.format) / 2;
  parallel_rows(matrix.n(), matrix.k(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* codes = row_start(matrix.codes, row);
      const uint8_t* scales = row_start(matrix.scales, row);
      auto* out = reinterpret_cast<Bits*>(row_start(result, row));
      for (int64_t block = 0; block < blocks; ++block) {
        const Bits* values = &table[scales[block] * kCodes];
        for (const uint8_t pair : std::span(codes + block * block_bytes, block_bytes)) {
          *out++ = values[pair & 15];
          *out++ = values[pair >> 4];
        }
      }
    }
  });
}

void convert_rows(const MatrixView& matrix, const TensorView& result) {
  std::vector<double> values(matrix.k());
  for (int64_t row = 0; row < matrix.n(); ++row) {
    decode_row(matrix, row, values);
    encode(result.dtype, values, row_start(result, row));
  }
}

}  // namespace

TensorView dequantize(const MatrixView& matrix, DType dtype) {
  validate(matrix);
  require_host(matrix);
  require_plain_dtype(dtype);
  TensorView result = allocate_host_tensor(dtype, {matrix.n(), matrix.k()});
  if (result.size() == 0) return result;
  if (matrix.format != WeightFormat::NVFP4 && matrix.format != WeightFormat::MXFP4) {
    convert_rows(matrix, result);
  } else if (dtype == DType::F32) {
    dequantize_fp4<uint32_t>(matrix, result);
  } else {
    dequantize_fp4<uint16_t>(matrix, result);
  }
  return result;
}

}  // namespace sluice
