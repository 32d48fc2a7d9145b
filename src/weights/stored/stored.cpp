#include "weights/stored/stored.hpp"

#include "formats/host_matrix.hpp"
#include "formats/matrix_copy.hpp"
#include "runtime/operands.hpp"
#include "runtime/upload.hpp"
#include "weights/stored/kernels/fragments.cuh"

namespace sluice {
namespace {

using device::ScaleType;

static_assert(static_cast<int>(device::StoredInt4::GPTQv2) == static_cast<int>(Int4Layout::GPTQv2));

ScaleType scale_type(DType dtype) {
  switch (dtype) {
    case DType::F32: return ScaleType::F32;
    case DType::BF16: return ScaleType::BF16;
    case DType::F16: return ScaleType::F16;
    case DType::E4M3: return ScaleType::E4M3;
    case DType::E8M0: return ScaleType::E8M0;
    default: fail(ErrorCode::Unsupported, "scales: no kernel reads ", dtype);
  }
}

/// A contiguous copy of a host vector or matrix with any strides.
TensorView gather_elements(TensorView part) {
  const Dims shape = part.shape;
  if (part.rank() == 1) {
    part.shape = {shape[0], 1};
    part.strides = {part.strides[0], 1};
  }
  return contiguous_copy(part).reshape(shape);
}

}  // namespace

TensorView as_bytes(const TensorView& part) {
  TensorView bytes = part;
  bytes.dtype = DType::U8;
  const bool is_matrix = part.rank() == 2;
  bytes.shape = {is_matrix ? part.shape[0] : 1,
                 byte_size(part.dtype, is_matrix ? part.shape[1] : part.size())};
  bytes.strides = {is_matrix ? byte_size(part.dtype, part.strides[0]) : 0, 1};
  return bytes;
}

bool has_whole_fragments(const MatrixView& source) {
  const bool mixes_rows_or_groups =
      source.format == WeightFormat::INT4 &&
      (source.int4_layout != Int4Layout::CompressedTensors || source.group_index.is_set() ||
       source.group_size % device::kFragmentSize != 0);
  const int fragment_bytes = device::code_bits(static_cast<device::StoredFormat>(source.format));
  const bool has_aligned_scales =
      reinterpret_cast<uintptr_t>(source.scales.data) % byte_size(source.scales.dtype, 1) == 0;
  return source.n() > 0 && has_aligned_scales && !mixes_rows_or_groups &&
         has_aligned_rows(source.codes, std::min(fragment_bytes, 16));
}

bool has_aligned_rows(const TensorView& view, int64_t alignment) {
  return reinterpret_cast<uintptr_t>(view.data) % alignment == 0 &&
         (view.shape[0] <= 1 || byte_size(view.dtype, view.strides[0]) % alignment == 0);
}

void require_uploadable(const Stream& stream, const MatrixView& matrix) {
  validate(matrix);
  for_each_part(matrix, [&](const char* name, const TensorView& part) {
    if (!part.device.is_host()) require_device(name, part.device, stream.device());
  });
}

MatrixView upload(const Stream& stream, const MatrixView& matrix) {
  require_uploadable(stream, matrix);
  require_not_capturing("upload", stream);
  return upload_unchecked(stream, matrix);
}

MatrixView upload_unchecked(const Stream& stream, MatrixView matrix) {
  for_each_part(matrix, [&](const char*, TensorView& part) {
    if (!part.device.is_host()) return;
    if (&part == &matrix.global_scale) {
      part = gather_elements(part.reshape({1}));
      return;
    }
    const bool has_rows = part.is_contiguous() || (part.rank() == 2 && part.strides[1] == 1);
    part = upload_rows(stream, as_bytes(has_rows ? part : gather_elements(part)))
               .reinterpret(part.dtype, part.shape);
  });
  return matrix;
}

device::StoredMatrix stored_matrix(const MatrixView& matrix) {
  const auto bytes = [](const TensorView& part) { return static_cast<const uint8_t*>(part.data); };
  const auto pitch = [](const TensorView& part) { return byte_size(part.dtype, part.strides[0]); };
  const TensorView& global = matrix.global_scale;
  const bool by_value = global.is_set() && global.device.is_host();
  device::StoredMatrix stored{
      .codes = bytes(matrix.codes),
      .scales = bytes(matrix.scales),
      .zeros = bytes(matrix.zeros),
      .group_index = bytes(matrix.group_index),
      .global_scale = by_value ? nullptr : bytes(global),
      .code_pitch = pitch(matrix.codes),
      .zero_pitch = pitch(matrix.zeros),
      .n = static_cast<int>(matrix.n()),
      .k = static_cast<int>(matrix.k()),
      .block_columns = 1,
      .global_value = by_value ? stored_global_scale(matrix) : 1,
      .format = static_cast<device::StoredFormat>(matrix.format),
      .int4_layout = static_cast<device::StoredInt4>(matrix.int4_layout),
      .scale_type = ScaleType::None,
      .global_divides = global.is_set() && matrix.global_scale_rule == GlobalScaleRule::Divide,
  };
  if (is_plain(matrix.format)) return stored;
  const ScaleGrid grid = scale_grid(matrix);
  stored.scale_row_pitch = byte_size(grid.dtype, grid.row_stride);
  stored.scale_column_pitch = byte_size(grid.dtype, grid.column_stride);
  stored.block_row_shift = grid.block_rows == 1                     ? 0
                           : scaling(matrix.format) == Scaling::Row ? 31
                                                                    : 7;
  stored.block_columns = static_cast<int>(grid.block_columns);
  stored.scale_columns = static_cast<int>(grid.columns);
  stored.scale_type = scale_type(grid.dtype);
  stored.swizzled = grid.swizzled;
  return stored;
}

}  // namespace sluice
