#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

void require_edge(const char* operand, const MatrixView& matrix, int64_t column, int64_t multiple) {
  require(column % multiple == 0 || column == matrix.k(), operand, ": expected a multiple of ",
          multiple, " for this ", matrix.format, " matrix, got ", column);
}

MatrixView slice_int4(const MatrixView& matrix, int64_t begin, int64_t end) {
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
  if (has_groups(matrix.format)) return slice_int4(matrix, begin, end);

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
