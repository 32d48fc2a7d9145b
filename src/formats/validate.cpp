#include "formats/host_matrix.hpp"

namespace sluice {
namespace {

void require_memory(const char* part, const TensorView& view) {
  require(view.size() == 0 || view.data != nullptr, part, ": expected memory, got a null pointer");
  require(view.strides.rank() == view.rank() &&
              std::ranges::all_of(view.strides, [](int64_t stride) { return stride >= 0; }),
          part, ": expected a stride from 0 up for each axis of ", view, ", got ", view.strides);
}

void require_matrix(const char* part, const TensorView& view, DType dtype) {
  const bool as_unsigned = bit_width(dtype) <= 8 ? view.dtype == DType::U8
                                                 : dtype == DType::I32 && view.dtype == DType::U32;
  require(view.rank() == 2 && (view.dtype == dtype || as_unsigned), part, ": expected a matrix of ",
          dtype, ", got ", view);
  require((view.strides[1] == 1 || view.shape[1] <= 1) &&
              (view.dtype != DType::E2M1 || view.strides[0] % 2 == 0),
          part, ": expected rows of consecutive elements on whole bytes, got strides ",
          view.strides);
}

void require_shape(const char* part, const TensorView& view, const Dims& expected) {
  require(view.shape == expected, part, ": expected shape ", expected, ", got ", view);
}

void validate_microscaled(const MatrixView& matrix) {
  const TensorView& scales = matrix.scales;
  const DType dtype = scale_dtype(matrix.format);
  const int block = scale_block(matrix.format);
  require(matrix.k() % block == 0, "codes: expected K to be a multiple of ", block, " for ",
          matrix.format, ", got ", matrix.k());
  if (matrix.scale_layout == ScaleLayout::RowMajor) {
    require_matrix("scales", scales, dtype);
    require_shape("scales", scales, {matrix.n(), matrix.k() / block});
    return;
  }
  const Dims padded = swizzled_shape(matrix.n(), matrix.k() / block);
  require(scales.is_set() && (scales.dtype == dtype || scales.dtype == DType::U8) &&
              scales.size() >= element_count(padded) &&
              (padded[1] == 0 || scales.size() % checked_mul(128, padded[1]) == 0),
          "scales: expected swizzled ", dtype, padded, ", got ", scales);
  require(scales.is_contiguous(), "scales: expected swizzled scales to be contiguous, got strides ",
          scales.strides);
}

void validate_row_scales(const MatrixView& matrix) {
  const TensorView& scales = matrix.scales;
  const int64_t n = matrix.n();
  require(scales.is_set() && is_plain_dtype(scales.dtype) &&
              (scales.size() == 1 || scales.shape == Dims{n} || scales.shape == Dims{n, 1}),
          "scales: expected one or ", n, " of f32, bf16 or f16, got ", scales);
}

void validate_block_scales(const MatrixView& matrix) {
  const TensorView& scales = matrix.scales;
  require(is_plain_dtype(scales.dtype) || scales.dtype == DType::E8M0 || scales.dtype == DType::U8,
          "scales: expected f32, bf16, f16 or e8m0, got ", scales);
  const Dims by_row{matrix.n(), ceil_div(matrix.k(), kFp8Block)};
  const Dims by_block{ceil_div(by_row[0], kFp8Block), by_row[1]};
  require(scales.shape == by_block || scales.shape == by_row, "scales: expected shape ", by_block,
          " for 128x128 blocks or ", by_row, " for 1x128, got ", scales);
}

void validate_groups(const MatrixView& matrix) {
  require(matrix.int4_layout <= Int4Layout::GPTQv2,
          "int4_layout: expected an Int4Layout, got the value ",
          static_cast<int>(matrix.int4_layout));
  require_count("group_size", matrix.group_size, 30);
  require(is_plain_dtype(matrix.scales.dtype), "scales: expected f32, bf16 or f16, got ",
          matrix.scales);
  const int64_t groups = ceil_div(matrix.k(), matrix.group_size);
  const auto by_group = [&](int64_t channels) {
    return matrix.int4_layout == Int4Layout::CompressedTensors ? Dims{channels, groups}
                                                               : Dims{groups, channels};
  };
  require(matrix.scales.shape == by_group(matrix.n()), "scales: expected shape ",
          by_group(matrix.n()), " for groups of ", matrix.group_size, ", got ", matrix.scales);
  if (matrix.zeros.is_set()) {
    require_matrix("zeros", matrix.zeros, DType::I32);
    require_shape("zeros", matrix.zeros, by_group(ceil_div(matrix.n(), 8)));
  }
  const TensorView& index = matrix.group_index;
  if (!index.is_set()) return;
  require(index.dtype == DType::I32 && index.shape == Dims{matrix.k()} && index.is_contiguous(),
          "group_index: expected contiguous i32[", matrix.k(), "], got ", index);
  for (int64_t k = 0; index.device.is_host() && k < index.shape[0]; ++k) {
    const int32_t group = read_i32(index, k);
    require(group >= 0 && group < groups, "group_index: expected 0 to ", groups - 1, ", got ",
            group, " for column ", k);
  }
}

}  // namespace

void validate(const MatrixView& matrix) {
  const WeightFormat format = matrix.format;
  for_each_part(matrix, require_memory);
  require_matrix("codes", matrix.codes, code_dtype(format));
  require(matrix.scale_layout == ScaleLayout::RowMajor ||
              (matrix.scale_layout == ScaleLayout::Swizzled && is_microscaled(format)),
          "scale_layout: expected row-major for ", format, "; only ",
          FormatNames{is_microscaled, " and "}, " can be swizzled");
  const auto require_none = [format](const char* part, const TensorView& view) {
    require(!view.is_set(), part, ": expected none for ", format, ", got ", view);
  };
  switch (scaling(format)) {
    case Scaling::None: require_none("scales", matrix.scales); break;
    case Scaling::Row: validate_row_scales(matrix); break;
    case Scaling::Block: validate_block_scales(matrix); break;
    case Scaling::Group: validate_groups(matrix); break;
    case Scaling::NV:
    case Scaling::MX: validate_microscaled(matrix); break;
  }
  if (!has_groups(format)) {
    require_none("zeros", matrix.zeros);
    require_none("group_index", matrix.group_index);
  }
  const TensorView& global = matrix.global_scale;
  require(!global.is_set() || (global.dtype == DType::F32 && global.size() == 1),
          "global_scale: expected one f32, got ", global);
}

}  // namespace sluice
