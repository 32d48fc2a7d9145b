#include <cmath>
#include <vector>

#include "formats/host_matrix.hpp"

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

}  // namespace sluice
