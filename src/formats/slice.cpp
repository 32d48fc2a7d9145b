#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

void slice_int4_rows(MatrixView& matrix, int64_t begin, int64_t end) {
  const int axis = matrix.int4_layout == Int4Layout::CompressedTensors ? 0 : 1;
  const bool packs_rows = matrix.int4_layout == Int4Layout::AWQ;
  require(!packs_rows || end % 8 == 0, "end: expected a multiple of 8 for AWQ, got ", end);
  const auto words = [&](const TensorView& part) {
    return part.slice(axis, begin / 8, ceil_div(end, 8));
  };
  matrix.codes = packs_rows ? words(matrix.codes) : matrix.codes.slice(axis, begin, end);
  matrix.scales = matrix.scales.slice(axis, begin, end);
  if (matrix.zeros.is_set()) matrix.zeros = words(matrix.zeros);
}

void require_edge(const char* operand, const MatrixView& matrix, int64_t column, int64_t multiple) {
  require(column % multiple == 0 || column == matrix.k(), operand, ": expected a multiple of ",
          multiple, " for this ", matrix.format, " matrix, got ", column);
}

MatrixView slice_int4_columns(const MatrixView& matrix, int64_t begin, int64_t end) {
  MatrixView columns = matrix;
  const int64_t first_group = begin / matrix.group_size;
  const int64_t end_group = ceil_div(end, matrix.group_size);
  if (end_group - first_group == 1) {
    columns.group_size = end - begin;
  } else {
    require_edge("begin", matrix, begin, matrix.group_size);
  }
  const int per_word = matrix.int4_layout == Int4Layout::AWQ ? 1 : 8;
  require_edge("begin", matrix, begin, per_word);
  require_edge("end", matrix, end, per_word);
  const int axis = matrix.int4_layout == Int4Layout::CompressedTensors ? 1 : 0;
  columns.codes = matrix.codes.slice(axis, begin / per_word, ceil_div(end, per_word));
  columns.scales = matrix.scales.slice(axis, first_group, end_group);
  if (matrix.zeros.is_set()) columns.zeros = matrix.zeros.slice(axis, first_group, end_group);
  return columns;
}

}  // namespace

MatrixView slice_rows(const MatrixView& matrix, int64_t begin, int64_t end) {
  validate(matrix);
  require(0 <= begin && begin <= end && end <= matrix.n(), "rows: expected a range within [0, ",
          matrix.n(), "], got [", begin, ", ", end, ")");
  const auto require_start = [&](int64_t multiple) {
    require(begin % multiple == 0, "begin: expected a multiple of ", multiple, " for this ",
            matrix.format, " matrix, got ", begin);
  };
  MatrixView rows = matrix;
  if (has_groups(matrix.format)) {
    require_start(8);
    slice_int4_rows(rows, begin, end);
    return rows;
  }
  rows.codes = matrix.codes.slice(0, begin, end);
  if (is_plain(matrix.format) ||
      (scaling(matrix.format) == Scaling::Row && matrix.scales.size() == 1)) {
    return rows;
  }
  const ScaleGrid grid = scale_grid(matrix);
  if (!grid.swizzled) {
    require_start(grid.block_rows);
    rows.scales = matrix.scales.slice(0, begin / grid.block_rows, ceil_div(end, grid.block_rows));
  } else if (grid.columns > 0) {
    require_start(128);
    const Dims padded = swizzled_shape(end, grid.columns);
    rows.scales = matrix.scales.reshape({matrix.scales.size() / padded[1], padded[1]})
                      .slice(0, begin, padded[0]);
  }
  return rows;
}

MatrixView slice_columns(const MatrixView& matrix, int64_t begin, int64_t end) {
  validate(matrix);
  require(0 <= begin && begin < end && end <= matrix.k(), "columns: expected some within [0, ",
          matrix.k(), "], got [", begin, ", ", end, ")");
  if (end - begin == matrix.k()) return matrix;
  if (matrix.scale_layout == ScaleLayout::Swizzled) {
    fail(ErrorCode::Unsupported, "scale_layout: expected row-major to take columns, got swizzled");
  }
  if (matrix.group_index.is_set()) {
    fail(ErrorCode::Unsupported,
         "group_index: expected none to take columns, as act-order scatters each group over them");
  }
  if (has_groups(matrix.format)) return slice_int4_columns(matrix, begin, end);

  MatrixView columns = matrix;
  if (const int block = scale_block(matrix.format); block > 1) {
    if (is_microscaled(matrix.format)) require_edge("end", matrix, end, block);
    if (ceil_div(end, block) - begin / block > 1 || is_microscaled(matrix.format)) {
      require_edge("begin", matrix, begin, block);
    }
    columns.scales = matrix.scales.slice(1, begin / block, ceil_div(end, block));
  }
  const int64_t per_element = matrix.k() / matrix.codes.shape[1];
  columns.codes = matrix.codes.slice(1, begin / per_element, end / per_element);
  return columns;
}

}  // namespace sluice
