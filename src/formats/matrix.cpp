#include "sluice/formats/matrix.hpp"

#include "formats/matrix_parts.hpp"

namespace sluice {

int64_t MatrixView::n() const {
  if (!has_groups(format) || int4_layout == Int4Layout::CompressedTensors) {
    return codes.shape[0];
  }
  return checked_mul(codes.shape[1], int4_layout == Int4Layout::AWQ ? 8 : 1);
}

int64_t MatrixView::k() const {
  if (!has_groups(format)) {
    const bool in_pairs = code_dtype(format) == DType::E2M1 && codes.dtype == DType::U8;
    return checked_mul(codes.shape[1], in_pairs ? 2 : 1);
  }
  if (int4_layout == Int4Layout::AWQ) return codes.shape[0];
  if (int4_layout != Int4Layout::CompressedTensors) return checked_mul(codes.shape[0], 8);
  // Where the groups end within the last word, the rest of it is padding.
  const int64_t nibbles = checked_mul(codes.shape[1], 8);
  const int64_t grouped = checked_mul(scales.shape[1], group_size);
  return grouped < nibbles && grouped > nibbles - 8 ? grouped : nibbles;
}

ScaleGrid scale_grid(const MatrixView& matrix) {
  const TensorView& scales = matrix.scales;
  const int64_t n = matrix.n();
  ScaleGrid grid{.dtype = scales.dtype,
                 .block_columns = scale_block(matrix.format),
                 .swizzled = matrix.scale_layout == ScaleLayout::Swizzled,
                 .row_stride = scales.strides[0],
                 .column_stride = scales.strides[1]};
  if (grid.dtype == DType::U8) {
    grid.dtype = is_microscaled(matrix.format) ? scale_dtype(matrix.format) : DType::E8M0;
  }
  switch (scaling(matrix.format)) {
    case Scaling::Row:
      grid.block_columns = std::max<int64_t>(matrix.k(), 1);
      if (scales.size() == 1) grid.block_rows = std::max<int64_t>(n, 1);
      break;
    case Scaling::Block:
      if (scales.shape[0] != n) grid.block_rows = kFp8Block;
      break;
    case Scaling::Group:
      grid.block_columns = matrix.group_size;
      if (matrix.int4_layout != Int4Layout::CompressedTensors) {
        std::swap(grid.row_stride, grid.column_stride);
      }
      break;
    case Scaling::None:
    case Scaling::NV:
    case Scaling::MX: break;
  }
  grid.rows = ceil_div(n, grid.block_rows);
  grid.columns = ceil_div(matrix.k(), grid.block_columns);
  return grid;
}

}  // namespace sluice
