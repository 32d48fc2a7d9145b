#include <bit>
#include <cmath>
#include <vector>

#include "formats/host_matrix.hpp"
#include "sluice/formats/quantize.hpp"

namespace sluice {
namespace {

/// Nibble `position` of word (row, column).
int nibble(const TensorView& words, int64_t row, int64_t column, int64_t position) {
  return read_i32(words, row * words.strides[0] + column) >> (4 * position) & 15;
}

int64_t awq_position(int64_t channel) { return channel % 8 / 2 + channel % 2 * 4; }

int int4_code(const MatrixView& matrix, int64_t row, int64_t k) {
  switch (matrix.int4_layout) {
    case Int4Layout::CompressedTensors: return nibble(matrix.codes, row, k / 8, k % 8);
    case Int4Layout::AWQ: return nibble(matrix.codes, k, row / 8, awq_position(row));
    case Int4Layout::GPTQ:
    case Int4Layout::GPTQv2: break;
  }
  return nibble(matrix.codes, k / 8, row, k % 8);
}

int int4_zero(const MatrixView& matrix, int64_t row, int64_t group) {
  if (!matrix.zeros.is_set()) return 8;
  switch (matrix.int4_layout) {
    case Int4Layout::CompressedTensors: return nibble(matrix.zeros, row / 8, group, row % 8);
    case Int4Layout::AWQ: return nibble(matrix.zeros, group, row / 8, awq_position(row));
    case Int4Layout::GPTQ: {
      // The ones were taken from the whole word, so a zero of 0 borrowed from the next nibble.
      const uint32_t word = read_i32(matrix.zeros, group * matrix.zeros.strides[0] + row / 8);
      return static_cast<int>((word + 0x11111111U) >> (4 * (row % 8)) & 15);
    }
    case Int4Layout::GPTQv2: break;
  }
  return nibble(matrix.zeros, group, row / 8, row % 8);
}

/// A row's values, with every operation rounded to `Real`.
template <class Real>
void decode_as(const MatrixView& matrix, int64_t row, std::span<double> values) {
  const bool is_int4 = has_groups(matrix.format);
  const int64_t k = std::ssize(values);
  if (!is_int4) decode(code_dtype(matrix.format), row_start(matrix.codes, row), values);

  const bool has_scales = matrix.scales.is_set();
  const ScaleGrid grid =
      has_scales ? scale_grid(matrix) : ScaleGrid{.block_columns = k, .columns = 1};
  const Real global = stored_global_scale(matrix);
  const int64_t scale_bytes = byte_size(grid.dtype, 1);
  const auto step = [&](int64_t group) -> Real {
    const int64_t offset = grid.offset(row / grid.block_rows, group) * scale_bytes;
    const Real scale =
        has_scales ? read_float(grid.dtype, static_cast<uint8_t*>(matrix.scales.data) + offset) : 1;
    return matrix.global_scale_rule == GlobalScaleRule::Divide ? scale / global : scale * global;
  };

  if (matrix.group_index.is_set()) {
    std::vector<Real> steps(grid.columns);
    for (int64_t group = 0; group < grid.columns; ++group) steps[group] = step(group);
    for (int64_t i = 0; i < k; ++i) {
      const int32_t group = read_i32(matrix.group_index, i);
      // A graph may find other indices than those that were checked.
      const bool exists = group >= 0 && group < grid.columns;
      values[i] =
          exists ? (int4_code(matrix, row, i) - int4_zero(matrix, row, group)) * steps[group] : NAN;
    }
    return;
  }
  for (int64_t group = 0; group < grid.columns; ++group) {
    const Real factor = step(group);
    const int zero = is_int4 ? int4_zero(matrix, row, group) : 0;
    const int64_t first = group * grid.block_columns;
    for (int64_t i = first; i < std::min(first + grid.block_columns, k); ++i) {
      values[i] =
          static_cast<Real>(is_int4 ? int4_code(matrix, row, i) - zero : values[i]) * factor;
    }
  }
}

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

void decode_row(const MatrixView& matrix, int64_t row, std::span<double> values) {
  require_host(matrix);
  require(row >= 0 && row < matrix.n(), "row: expected 0 to ", matrix.n() - 1, ", got ", row);
  require(std::ssize(values) == matrix.k(), "values: expected ", matrix.k(), ", got ",
          values.size());
  decode_as<double>(matrix, row, values);
}

void dequantize_row(const MatrixView& matrix, int64_t row, std::span<double> values) {
  decode_as<float>(matrix, row, values);
}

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
