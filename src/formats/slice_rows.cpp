#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

void slice_int4(MatrixView& matrix, int64_t begin, int64_t end) {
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
    slice_int4(rows, begin, end);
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

}  // namespace sluice
