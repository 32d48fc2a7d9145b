#include <bit>
#include <vector>

#include "formats/host_matrix.hpp"
#include "formats/parallel_rows.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {
namespace {

constexpr int kCodes = 16;
constexpr int kScaleBytes = 256;

/// The value of every code under every scale byte.
std::vector<double> fp4_values(const MatrixView& matrix) {
  const float global = stored_global_scale(matrix);
  const bool divides = matrix.global_scale_rule == GlobalScaleRule::Divide;
  std::vector<double> values;
  values.reserve(size_t{kScaleBytes} * kCodes);
  for (int byte = 0; byte < kScaleBytes; ++byte) {
    const float scale = read_float(scale_dtype(matrix.format), &byte);
    const float step = divides ? scale / global : scale * global;
    for (int code = 0; code < kCodes; ++code) {
      values.push_back(read_float(DType::E2M1, &code) * step);
    }
  }
  return values;
}

/// Through a table. `Bits` is an integer as wide as the result's elements.
template <class Bits>
void dequantize_fp4(const MatrixView& matrix, const TensorView& result) {
  std::vector<Bits> table(size_t{kScaleBytes} * kCodes);
  encode(result.dtype, fp4_values(matrix), table.data());
  const ScaleGrid grid = scale_grid(matrix);
  const auto* scales = static_cast<const uint8_t*>(matrix.scales.data);
  const int64_t block_bytes = grid.block_columns / 2;
  parallel_rows(matrix.n(), matrix.k(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* codes = row_start(matrix.codes, row);
      auto* out = reinterpret_cast<Bits*>(row_start(result, row));
      for (int64_t block = 0; block < grid.columns; ++block) {
        const Bits* values = &table[scales[grid.offset(row, block)] * kCodes];
        for (const uint8_t pair : std::span(codes + block * block_bytes, block_bytes)) {
          *out++ = values[pair & 15];
          *out++ = values[pair >> 4];
        }
      }
    }
  });
}

/// As encode(), for values that f32 holds, and in vectors.
void encode_bf16(std::span<const double> values, uint16_t* elements) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(values[i]));
    const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    elements[i] = (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : rounded;
  }
}

void convert_rows(const MatrixView& matrix, const TensorView& result) {
  parallel_rows(matrix.n(), matrix.k(), [&](int64_t begin, int64_t end) {
    std::vector<double> values(matrix.k());
    for (int64_t row = begin; row < end; ++row) {
      dequantize_row(matrix, row, values);
      if (result.dtype == DType::BF16) {
        encode_bf16(values, reinterpret_cast<uint16_t*>(row_start(result, row)));
      } else {
        encode(result.dtype, values, row_start(result, row));
      }
    }
  });
}

}  // namespace

void dequantize_into(const MatrixView& matrix, const TensorView& result) {
  if (code_dtype(matrix.format) != DType::E2M1) {
    convert_rows(matrix, result);
  } else if (result.dtype == DType::F32) {
    dequantize_fp4<uint32_t>(matrix, result);
  } else {
    dequantize_fp4<uint16_t>(matrix, result);
  }
}

TensorView dequantize(const MatrixView& matrix, DType dtype) {
  validate(matrix);
  require_host(matrix);
  require_plain_dtype(dtype);
  TensorView result = allocate_host_tensor(dtype, {matrix.n(), matrix.k()});
  dequantize_into(matrix, result);
  return result;
}

}  // namespace sluice
