#include "sluice/formats/matrix.hpp"

#include <array>
#include <ostream>

#include "core/fail.hpp"
#include "formats/host_matrix.hpp"
#include "sluice/formats/numbers.hpp"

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
    {"bf16", DType::BF16, DType::U8, 1},
    {"f16", DType::F16, DType::U8, 1},
    {"f32", DType::F32, DType::U8, 1},
    {"nvfp4", DType::E2M1, DType::E4M3, 16},
    {"mxfp4", DType::E2M1, DType::E8M0, 32},
});

const FormatTraits& traits(WeightFormat format) {
  const auto index = static_cast<size_t>(format);
  require(index < kTraits.size(), "format: expected a WeightFormat, got the value ", index);
  return kTraits[index];
}

void require_rows(const char* part, const TensorView& view, DType dtype) {
  const bool as_bytes = bit_width(dtype) <= 8 && view.dtype == DType::U8;
  require(view.rank() == 2 && (view.dtype == dtype || as_bytes), part, ": expected a matrix of ",
          dtype, ", got ", view);
  require(view.size() == 0 || view.data != nullptr, part, ": expected memory, got a null pointer");
  require(view.strides.rank() == 2 && (view.strides[1] == 1 || view.shape[1] <= 1) &&
              view.strides[0] >= 0 && (view.dtype != DType::E2M1 || view.strides[0] % 2 == 0),
          part, ": expected rows of consecutive elements on whole bytes, got strides ",
          view.strides);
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

int scale_block(WeightFormat format) { return traits(format).block; }

DType scale_dtype(WeightFormat format) { return traits(format).scale; }

void validate(const MatrixView& matrix) {
  const FormatTraits& format = traits(matrix.format);
  require_rows("codes", matrix.codes, format.code);
  if (format.block == 1) {
    require(!matrix.scales.is_set(), "scales: expected none for ", format.name, ", got ",
            matrix.scales);
  } else {
    require(matrix.k() % format.block == 0, "codes: expected K to be a multiple of ", format.block,
            " for ", format.name, ", got ", matrix.k());
    require_rows("scales", matrix.scales, format.scale);
    const Dims expected{matrix.n(), matrix.k() / format.block};
    require(matrix.scales.shape == expected, "scales: expected shape ", expected, ", got ",
            matrix.scales);
  }
  const TensorView& global = matrix.global_scale;
  require(!global.is_set() || (global.dtype == DType::F32 && global.size() == 1 && global.data),
          "global_scale: expected one f32, got ", global);
}

void decode_row(const MatrixView& matrix, int64_t row, std::span<double> values) {
  require_host(matrix);
  require(row >= 0 && row < matrix.n(), "row: expected 0 to ", matrix.n() - 1, ", got ", row);
  require(std::ssize(values) == matrix.k(), "values: expected ", matrix.k(), ", got ",
          values.size());
  const FormatTraits& format = traits(matrix.format);
  decode(format.code, row_start(matrix.codes, row), values);

  double global = 1;
  if (matrix.global_scale.is_set()) decode(DType::F32, matrix.global_scale.data, {&global, 1});
  if (matrix.global_scale_rule == GlobalScaleRule::Divide) global = 1 / global;

  const uint8_t* scales = row_start(matrix.scales, format.block > 1 ? row : 0);
  for (size_t first = 0; first < values.size(); first += format.block) {
    double scale = 1;
    if (format.block > 1) decode(format.scale, scales + first / format.block, {&scale, 1});
    for (double& value : values.subspan(first, format.block)) value *= scale * global;
  }
}

}  // namespace sluice
