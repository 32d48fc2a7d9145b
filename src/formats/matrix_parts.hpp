#pragma once

// The parts of a matrix in the same terms for every format.

#include "core/sizes.hpp"
#include "formats/format.hpp"

namespace sluice {

/// Calls `visit(name, part)` for each part that is set. `Matrix` is MatrixView, const or not.
template <class Matrix, class Visitor>
void for_each_part(Matrix& matrix, const Visitor& visit) {
  for (const auto& [name, part] : {std::pair{"codes", &matrix.codes},
                                   {"scales", &matrix.scales},
                                   {"global_scale", &matrix.global_scale},
                                   {"zeros", &matrix.zeros},
                                   {"group_index", &matrix.group_index}}) {
    if (part->is_set()) visit(name, *part);
  }
}

inline bool is_plain_dtype(DType dtype) {
  return dtype == DType::BF16 || dtype == DType::F16 || dtype == DType::F32;
}

/// Element (row, k) has scale (row / block_rows, k / block_columns) of `rows` by `columns`.
struct ScaleGrid {
  DType dtype = DType::F32;  ///< Never u8.
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  bool swizzled = false;
  int64_t row_stride = 0;  ///< In elements, unless swizzled.
  int64_t column_stride = 0;

  /// In elements.
  [[nodiscard]] int64_t offset(int64_t row, int64_t column) const {
    if (!swizzled) return row * row_stride + column * column_stride;
    return (row / 128 * ceil_div(columns, 4) + column / 4) * 512 + row % 32 * 16 +
           row % 128 / 32 * 4 + column % 4;
  }
};

/// Of a valid matrix that is not plain.
ScaleGrid scale_grid(const MatrixView& matrix);

/// The padded shape of swizzled scales.
inline Dims swizzled_shape(int64_t rows, int64_t columns) {
  return {round_up(rows, 128), round_up(columns, 4)};
}

}  // namespace sluice
