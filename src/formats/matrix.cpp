#include "sluice/formats/matrix.hpp"

#include <array>
#include <ostream>

#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

struct FormatTraits {
  std::string_view name;
  DType code;
  DType scale;
  int block;
};

// In the order of WeightFormat.
constexpr auto kTraits = std::to_array<FormatTraits>({
    {"bf16", DType::BF16, DType::F32, 1},
    {"f16", DType::F16, DType::F32, 1},
    {"f32", DType::F32, DType::F32, 1},
    {"nvfp4", DType::E2M1, DType::E4M3, 16},
    {"mxfp4", DType::E2M1, DType::E8M0, 32},
    {"fp8", DType::E4M3, DType::F32, 1},
    {"fp8-block", DType::E4M3, DType::F32, kFp8Block},
    {"mxfp8", DType::E4M3, DType::E8M0, 32},
    {"int4", DType::I32, DType::F32, 1},
});

const FormatTraits& traits(WeightFormat format) {
  const auto index = static_cast<size_t>(format);
  require(index < kTraits.size(), "format: expected a WeightFormat, got the value ", index);
  return kTraits[index];
}

}  // namespace

std::string_view name(WeightFormat format) { return traits(format).name; }

std::ostream& operator<<(std::ostream& out, WeightFormat format) { return out << name(format); }

WeightFormat parse_weight_format(std::string_view text) {
  std::string names;
  for (size_t index = 0; index < kTraits.size(); ++index) {
    if (kTraits[index].name == text) return static_cast<WeightFormat>(index);
    names += concat(index > 0 ? ", " : "", kTraits[index].name);
  }
  fail(ErrorCode::InvalidArgument, "format: expected one of ", names, ", got '", text, "'");
}

bool is_plain(WeightFormat format) { return format <= WeightFormat::F32; }

bool is_microscaled(WeightFormat format) { return traits(format).scale != DType::F32; }

int scale_block(WeightFormat format) { return traits(format).block; }

DType code_dtype(WeightFormat format) { return traits(format).code; }

DType scale_dtype(WeightFormat format) { return traits(format).scale; }

int64_t MatrixView::n() const {
  if (format != WeightFormat::INT4 || int4_layout == Int4Layout::CompressedTensors) {
    return codes.shape[0];
  }
  return checked_mul(codes.shape[1], int4_layout == Int4Layout::AWQ ? 8 : 1);
}

int64_t MatrixView::k() const {
  if (format != WeightFormat::INT4) {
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
    grid.dtype = matrix.format == WeightFormat::NVFP4 ? DType::E4M3 : DType::E8M0;
  }
  if (matrix.format == WeightFormat::FP8) {
    grid.block_columns = std::max<int64_t>(matrix.k(), 1);
    if (scales.size() == 1) grid.block_rows = std::max<int64_t>(n, 1);
  } else if (matrix.format == WeightFormat::FP8Block) {
    if (scales.shape[0] != n) grid.block_rows = kFp8Block;
  } else if (matrix.format == WeightFormat::INT4) {
    grid.block_columns = matrix.group_size;
    if (matrix.int4_layout != Int4Layout::CompressedTensors) {
      std::swap(grid.row_stride, grid.column_stride);
    }
  }
  grid.rows = ceil_div(n, grid.block_rows);
  grid.columns = ceil_div(matrix.k(), grid.block_columns);
  return grid;
}

}  // namespace sluice
